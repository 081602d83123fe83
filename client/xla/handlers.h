#pragma once

#include "xla/ffi/api/c_api.h"

namespace gradbus::ffi {

// XLA's handlers of one collective, whose buffers lie on the host or on a GPU.
//
// The operands are two tokens and the inputs, and the results are two tokens and the outputs.
// Further operands are ignored. gradbus/jax/_lowering.py writes the attributes.
//
// Both wait on the host until the operation has ended, so that its failure becomes the program's
// error. A stream that waited instead could only end the process.
XLA_FFI_Error* HostCollective(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* GpuCollective(XLA_FFI_CallFrame* frame);

}  // namespace gradbus::ffi
