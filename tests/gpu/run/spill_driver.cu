// A program of the driver API with mappings of its own, which prints the same results in every run.
// They include what the driver says about its pointers, with addresses made relative.

#include <cuda.h>
#include <cuda_runtime.h>

#include <string>

#include "spill_work.cuh"

namespace {

constexpr size_t kPlain = 300 * kMib;
constexpr size_t kPiece = 32 * kMib;
constexpr size_t kMapped = 2 * kPiece;

std::string Show(int attribute, CUresult error, unsigned long long value, CUdeviceptr base) {
  if (error != CUDA_SUCCESS) return "error " + std::to_string(error);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
      return "base + " + std::to_string(static_cast<long long>(value - base));
    case CU_POINTER_ATTRIBUTE_CONTEXT:
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      return value == 0 ? "null" : "set";
    default:
      return std::to_string(value);
  }
}

// A line for the range, and for each CUpointer_attribute as asked for alone and in a list.
std::string Describe(const std::string& name, CUdeviceptr base, size_t offset) {
  const std::string prefix = "result " + name + " + " + std::to_string(offset) + ": ";
  CUdeviceptr start = 0;
  size_t size = 0;
  const CUresult range = cuMemGetAddressRange(&start, &size, base + offset);
  std::string text = prefix + "range " +
                     Show(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, range, start, base) + ", " +
                     std::to_string(size) + " bytes\n";
  for (int number = 1; number <= CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE; ++number) {
    // Asking for the tokens changes the allocation.
    if (number == CU_POINTER_ATTRIBUTE_P2P_TOKENS) continue;
    auto attribute = static_cast<CUpointer_attribute>(number);
    unsigned long long alone = 0;
    unsigned long long listed = 0;
    void* list = &listed;
    const CUresult first = cuPointerGetAttribute(&alone, attribute, base + offset);
    const CUresult second = cuPointerGetAttributes(1, &attribute, &list, base + offset);
    text += prefix + "attribute " + std::to_string(number) + " is " +
            Show(number, first, alone, base) + ", in a list " + Show(number, second, listed, base) +
            "\n";
  }
  return text;
}

void MapPiece(CUdeviceptr address) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  MUST(cuMemCreate(&handle, kPiece, &properties, 0));
  MUST(cuMemMap(address, kPiece, 0, handle, 0));
  MUST(cuMemSetAccess(address, kPiece, &access, 1));
  // The mapping keeps the memory.
  MUST(cuMemRelease(handle));
  MUST(cuMemsetD32(address, 7, kPiece / 4));
}

// Maps the first piece's memory at the second's address, and the other way round.
void SwapPieces(CUdeviceptr base) {
  CUmemGenericAllocationHandle handles[2] = {};
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  MUST(cuCtxSynchronize());
  for (size_t i = 0; i < 2; ++i) {
    MUST(cuMemRetainAllocationHandle(&handles[i], reinterpret_cast<void*>(base + i * kPiece)));
    MUST(cuMemUnmap(base + i * kPiece, kPiece));
  }
  usleep(kPauseMicroseconds);
  for (size_t i = 0; i < 2; ++i) {
    MUST(cuMemMap(base + i * kPiece, kPiece, 0, handles[1 - i], 0));
    MUST(cuMemRelease(handles[1 - i]));
  }
  MUST(cuMemSetAccess(base, kMapped, &access, 1));
}

void Launch(CUfunction kernel, CUdeviceptr words, size_t size) {
  void* arguments[] = {&words};
  MUST(cuLaunchKernel(kernel, Blocks(size), 1, 1, kThreads, 1, 1, 0, nullptr, arguments, nullptr));
}

void ReadBack(CUdeviceptr address, size_t size) {
  std::vector<unsigned> words(size / sizeof(unsigned));
  MUST(cuMemcpyDtoH(words.data(), address, size));
  PrintDigest(words);
}

}  // namespace

int main() {
  Start();
  CUcontext context = nullptr;
  MUST(cuInit(0));
  MUST(cuDevicePrimaryCtxRetain(&context, 0));
  MUST(cuCtxSetCurrent(context));
  CUfunction kernel = nullptr;
  MUST(cudaGetFuncBySymbol(&kernel, reinterpret_cast<const void*>(Mix)));

  CUdeviceptr plain = 0;
  CUdeviceptr mapped = 0;
  MUST(cuMemAlloc(&plain, kPlain));
  MUST(cuMemsetD32(plain, 1, kPlain / 4));
  MUST(cuMemAddressReserve(&mapped, kMapped, 0, 0, 0));
  MapPiece(mapped);
  MapPiece(mapped + kPiece);

  std::string last;
  for (unsigned step = 0; step < kSteps; ++step) {
    Launch(kernel, plain, kPlain);
    Launch(kernel, mapped, kMapped);
    MUST(cuMemcpyDtoDAsync(plain + step * kMib, mapped + kPiece - kMib, 2 * kMib, nullptr));
    if (step % 10 == 9) SwapPieces(mapped);
    usleep(kPauseMicroseconds);
    const std::string now = Describe("plain", plain, 0) + Describe("plain", plain, 200 * kMib) +
                            Describe("plain", plain, kPlain - 1) +
                            Describe("mapped", mapped, kPiece + kMib);
    if (now != last) std::fputs(now.c_str(), stdout);
    last = now;
    ReadBack(plain + step * kMib, 4096);
  }
  ReadBack(plain, kPlain);
  ReadBack(mapped, kMapped);
  MUST(cuMemFree(plain));
}
