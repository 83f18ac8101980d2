# The CPU kernels of a build that must run on other machines, from the slowest to the fastest. ggml includes this.

macro(add_variant name)
  ggml_add_cpu_backend_variant(${name} ${ARGN})
  set_property(GLOBAL APPEND PROPERTY TRIMTAB_VARIANTS ${name})
endmacro()

add_variant(baseline)
if(GGML_SYSTEM_ARCH STREQUAL "x86")
  set(avx2 SSE42 AVX F16C FMA AVX2 BMI2)
  add_variant(avx2 ${avx2})
  add_variant(avx_vnni ${avx2} AVX_VNNI)
  add_variant(avx512 ${avx2} AVX512 AVX512_VNNI)
else()
  add_variant(dotprod DOTPROD FP16_VECTOR_ARITHMETIC)
endif()
