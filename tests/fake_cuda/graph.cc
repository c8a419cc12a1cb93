// Graphs, and the user objects that live as long as they do.

#include "tests/fake_cuda/memory.h"
#include "tests/fake_cuda/pool.h"
#include "tests/fake_cuda/process.h"
#include "tests/fake_cuda/stream.h"

// A launch shares the copy, so its objects outlast the destruction of both handles.
struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

struct CUuserObject_st : std::enable_shared_from_this<CUuserObject_st> {
  // The references that the program has, as opposed to those of graphs.
  std::vector<std::shared_ptr<void>> references;
};

namespace mb::fake_cuda {
namespace {

struct Destructors {
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
};

CUresult Release(CUuserObject object, unsigned count) {
  const std::shared_ptr<void> until_return = object->shared_from_this();
  if (count > object->references.size()) return CUDA_ERROR_INVALID_VALUE;
  object->references.resize(object->references.size() - count);
  return CUDA_SUCCESS;
}

}  // namespace

FAKE_EXPORT CUresult cuUserObjectCreate(CUuserObject* created, void* data, CUhostFn destroy,
                                        unsigned references, unsigned flags) {
  return Call(__func__, Needs::kInit, [&] {
    if (references == 0 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    // The destructor runs later, on a thread of the driver.
    const auto deleter = [data, destroy](CUuserObject object) {
      delete object;
      Global<Destructors>().queue->Push([data, destroy] {
        destroy(data);
        return CUDA_SUCCESS;
      });
    };
    const std::shared_ptr<CUuserObject_st> object(new CUuserObject_st, deleter);
    object->references.assign(references, object);
    *created = object.get();
    return CUDA_SUCCESS;
  });
}

FAKE_EXPORT CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
  return Call(__func__, Needs::kInit, [&] { return Release(object, count); });
}

FAKE_EXPORT CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                             unsigned flags) {
  return Call(__func__, Needs::kInit, [&] {
    if (graph == nullptr || count == 0) return CUDA_ERROR_INVALID_VALUE;
    graph->objects.push_back(object->shared_from_this());
    return (flags & CU_GRAPH_USER_OBJECT_MOVE) != 0 ? Release(object, count) : CUDA_SUCCESS;
  });
}

FAKE_EXPORT CUresult cuGraphCreate(CUgraph* graph, unsigned /*flags*/) {
  return Call(__func__, Needs::kInit, [&] {
    *graph = new CUgraph_st;
    return CUDA_SUCCESS;
  });
}

// The memory is taken at the upload or launch.
FAKE_EXPORT CUresult cuGraphAddMemAllocNode(CUgraphNode* node, CUgraph graph,
                                            const CUgraphNode* /*dependencies*/, size_t /*count*/,
                                            CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  return Call(__func__, Needs::kInit, [&] {
    FAKE_TRY(ReserveAddresses(&parameters->dptr, parameters->bytesize));
    graph->memory += Bytes(parameters->bytesize);
    *node = reinterpret_cast<CUgraphNode>(parameters->dptr);
    return CUDA_SUCCESS;
  });
}

FAKE_EXPORT CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                                 unsigned long long /*flags*/) {
  return Call(__func__, Needs::kContext, [&] {
    if (graph == nullptr) return CUDA_ERROR_INVALID_VALUE;
    *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
    return CUDA_SUCCESS;
  });
}

FAKE_EXPORT CUresult cuGraphUpload(CUgraphExec executable, CUstream /*stream*/) {
  return Call(__func__, Needs::kContext,
              [&] { return ReserveGraphMemory(executable->graph->memory); });
}

FAKE_EXPORT CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return Call(__func__, Needs::kInit, [&] {
    if (executable == nullptr) return CUDA_ERROR_INVALID_VALUE;
    FAKE_TRY(ReserveGraphMemory(executable->graph->memory));
    return Submit(stream, [graph = executable->graph] {
      for (const Work& node : graph->nodes) FAKE_TRY(node());
      return CUDA_SUCCESS;
    });
  });
}

FAKE_EXPORT CUresult cuGraphUpload_ptsz(CUgraphExec executable, CUstream stream) {
  return cuGraphUpload(executable, stream == nullptr ? CU_STREAM_PER_THREAD : stream);
}

FAKE_EXPORT CUresult cuGraphLaunch_ptsz(CUgraphExec executable, CUstream stream) {
  return cuGraphLaunch(executable, stream == nullptr ? CU_STREAM_PER_THREAD : stream);
}

FAKE_EXPORT CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return Call(__func__, Needs::kInit, [&] {
    if (executable == nullptr) return CUDA_ERROR_INVALID_VALUE;
    delete executable;
    return CUDA_SUCCESS;
  });
}

FAKE_EXPORT CUresult cuGraphDestroy(CUgraph graph) {
  return Call(__func__, Needs::kInit, [&] {
    if (graph == nullptr) return CUDA_ERROR_INVALID_VALUE;
    delete graph;
    return CUDA_SUCCESS;
  });
}

}  // namespace mb::fake_cuda
