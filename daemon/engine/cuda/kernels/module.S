/* The compiled kernels, as data for cuModuleLoadData. */
  .section .rodata
  .balign 64
  .globl gradbus_cuda_module
  .hidden gradbus_cuda_module
gradbus_cuda_module:
  .incbin "daemon/engine/cuda/kernels/kernels.fatbin"

  .section .note.GNU-stack, "", @progbits
