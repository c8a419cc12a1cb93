#pragma once

#include <Python.h>

// The C side of Python's buffer protocol. The limited API has it only from Python 3.11, which froze
// the layout and the numbers that 3.10 already had. Declaring them here lets one module serve both.
namespace mb::python {

// Py_buffer.
struct BufferView {
  void* address;
  PyObject* owner;
  Py_ssize_t size;
  Py_ssize_t item_size;
  int read_only;
  int rank;
  const char* format;
  Py_ssize_t* shape;
  Py_ssize_t* strides;
  Py_ssize_t* suboffsets;
  void* internal;
};

// Py_bf_getbuffer and Py_bf_releasebuffer.
inline constexpr int kGetBufferSlot = 1;
inline constexpr int kReleaseBufferSlot = 2;

// What a consumer asks for: the PyBUF_ flags.
inline constexpr int kBufferWritable = 0x1;
inline constexpr int kBufferFormat = 0x4;
inline constexpr int kBufferShape = 0x8;
inline constexpr int kBufferStrides = 0x10 | kBufferShape;
inline constexpr int kBufferFortranContiguous = 0x40 | kBufferStrides;
inline constexpr int kBufferAnyContiguous = 0x80 | kBufferStrides;

}  // namespace mb::python
