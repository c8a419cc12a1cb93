// Tells ThreadSanitizer what it cannot see in the distribution's gRPC: whatever precedes the start
// of an operation also precedes its completion. These functions stand in front of gRPC's own.

#include <dlfcn.h>
#include <grpc/grpc.h>

extern "C" void __tsan_acquire(void* address);
extern "C" void __tsan_release(void* address);

namespace {

void* FindBehind(const void* caller, const char* name) {
  if (void* next = dlsym(RTLD_NEXT, name)) return next;
  // gRPC came with a module, outside the global scope.
  Dl_info about{};
  dladdr(caller, &about);
  return dlsym(dlopen(about.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
}

grpc_event Completed(grpc_event event) {
  if (event.type == GRPC_OP_COMPLETE) __tsan_acquire(event.tag);
  return event;
}

}  // namespace

#define MB_FIND_REAL(name) \
  static const auto real = \
      reinterpret_cast<decltype(&(name))>(FindBehind(__builtin_return_address(0), #name))
#define MB_IN_FRONT extern "C" __attribute__((visibility("default")))

MB_IN_FRONT grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops,
                                                  void* tag, void* reserved) {
  MB_FIND_REAL(grpc_call_start_batch);
  __tsan_release(tag);
  return real(call, ops, nops, tag, reserved);
}

MB_IN_FRONT grpc_call_error grpc_server_request_registered_call(
    grpc_server* server, void* registered_method, grpc_call** call, gpr_timespec* deadline,
    grpc_metadata_array* request_metadata, grpc_byte_buffer** optional_payload,
    grpc_completion_queue* cq_bound_to_call, grpc_completion_queue* cq_for_notification,
    void* tag_new) {
  MB_FIND_REAL(grpc_server_request_registered_call);
  __tsan_release(tag_new);
  return real(server, registered_method, call, deadline, request_metadata, optional_payload,
              cq_bound_to_call, cq_for_notification, tag_new);
}

MB_IN_FRONT grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                                  void* reserved) {
  MB_FIND_REAL(grpc_completion_queue_next);
  return Completed(real(cq, deadline, reserved));
}
