# Trimtab's build of llama.cpp. CMake includes this file in llama.cpp's project, inside pip's own copy of the source.
#
# It leaves out what the bindings never load, and edits the CPU kernels so that a token's logits are the same to the bit
# in any batch. ggml picks a kernel by the number of tokens in a pass, and each kernel rounds in its own order. Every
# edit either takes that choice away, or makes two kernels round alike. An edit that no longer applies stops the build.

set(LLAMA_BUILD_COMMON OFF)  # More than half of the compile. The bindings force the cached option on.
string(APPEND CMAKE_CXX_FLAGS " -w")  # Thousands of lines of warnings would bury an error.

if(TRIMTAB_EDITS STREQUAL "stock")
  return()
endif()

# In `file`, replaces the first `old` that comes after `anchor`.
function(edit file anchor old new)
  set(path "${PROJECT_SOURCE_DIR}/${file}")
  file(READ "${path}" text)
  string(FIND "${text}" "${anchor}" anchor_at)
  set(old_at -1)
  if(anchor_at GREATER -1)
    string(SUBSTRING "${text}" ${anchor_at} -1 rest)
    string(FIND "${rest}" "${old}" old_at)
  endif()
  if(old_at EQUAL -1)
    message(FATAL_ERROR "Trimtab's edit no longer applies: ${file} has no \"${old}\" after \"${anchor}\"")
  endif()
  string(LENGTH "${old}" length)
  math(EXPR start "${anchor_at} + ${old_at}")
  math(EXPR end "${start} + ${length}")
  string(SUBSTRING "${text}" 0 ${start} before)
  string(SUBSTRING "${text}" ${end} -1 after)
  file(WRITE "${path}" "${before}${new}${after}")
endfunction()

set(cpu ggml/src/ggml-cpu)
set(GGML_BLAS OFF)  # It would take over the passes of 32 tokens or more.

# 1. The library names its edits among its features, which is how Trimtab knows it.
edit(${cpu}/ggml-cpu.cpp "ggml_backend_cpu_get_features" "features.push_back({ nullptr, nullptr });"
  "features.push_back({ \"TRIMTAB\", \"${TRIMTAB_EDITS}\" }); features.push_back({ nullptr, nullptr });")

# 2. Flash attention has three kernels, and each depends on where the cache's cells lie. attention.h is one kernel for
#    every pass, and is given the cells in the order of their positions. For shapes that it declines, ggml keeps to the
#    plainest of its three.
file(COPY "${CMAKE_CURRENT_LIST_DIR}/attention.h" DESTINATION "${PROJECT_SOURCE_DIR}/${cpu}")
edit(${cpu}/ops.cpp "#include" "#include <cmath>" "#include <cmath>\n#include \"attention.h\"")
edit(${cpu}/ops.cpp "void ggml_compute_forward_flash_attn_ext(" "{" "{ if (trimtab::attend(params, dst)) return;")
edit(${cpu}/ops.cpp "no tiling, no KV-chunking" "params->use_ref" "true")
edit(src/llama-kv-cache.cpp "cells.get_seq_cells(" ";" [[;
  const auto earlier = [&](int32_t a, int32_t b) { return cells.pos_get(a) < cells.pos_get(b); };
  for (int32_t * list = data; list < data + n_slices*n_rows; list += n_rows) {
      int32_t * end = std::find(list, list + n_rows, -1);
      if (!std::is_sorted(list, end, earlier)) std::stable_sort(list, end, earlier);
  }]])

# 3. sgemm declines one token (on Arm, fewer than four or eight), which then takes the plain dot product.
set(sgemm ${cpu}/llamafile/sgemm.cpp)
foreach(fewest 2 4 8)
  edit(${sgemm} "bool llamafile_sgemm(" "if (n < ${fewest})" "if (false)")
endforeach()
#    It reads four rows side by side, which a processor's own prefetching follows badly, and one token then waits for
#    memory. So the rows that come next are asked for in the order of their addresses, and for few tokens each
#    thread takes one stretch of rows.
set(gemm "NOINLINE void gemm(int64_t m, int64_t n, int64_t BN)")
edit(${sgemm} "${gemm}" "int64_t job = params->ith;" "int64_t job = n <= 3 ? nb_job * params->ith / params->nth : params->ith;")
edit(${sgemm} "${gemm}" "job < nb_job" "job < (n <= 3 ? nb_job * (params->ith + 1) / params->nth : nb_job)")
edit(${sgemm} "${gemm}" "job = ggml_threadpool_chunk_add(" "job = n <= 3 ? job + 1 : ggml_threadpool_chunk_add(")
if(NOT MSVC)
  edit(${sgemm} "inline void gemm_bloc(" "// help compiler for op order."
    "if (RN <= 3) for (size_t at = 0; at < RM * KN; at += 64 / sizeof(TA)) __builtin_prefetch(A + lda * (ii + RM) + RM * l + at);")
  edit(${sgemm} "void gemm4xN(" "uint64_t a_delta"
    "for (size_t at = 0; at < 4 * sizeof(TA); at += 64) __builtin_prefetch((const char *) (A + lda * (ii + 8) + 4 * l) + at);
    uint64_t a_delta")
endif()

# 4. sgemm takes contiguous activations in float32, and others rounded to the weights' type. One token's permuted
#    activations count as contiguous, and several tokens' do not.
edit(${cpu}/ggml-cpu.c "void ggml_compute_forward_mul_mat(" "&& src1_cont)" "&& src1_cont && nb11 <= nb12)")

# 5. x86, Q4_K, Q5_K and Q6_K: k_quants.h is one kernel for any number of tokens.
file(COPY "${CMAKE_CURRENT_LIST_DIR}/k_quants.h" DESTINATION "${PROJECT_SOURCE_DIR}/${cpu}")
edit(${cpu}/repack.cpp "class tensor_traits :" "}  // namespace ggml::cpu::repack" "#include \"k_quants.h\"\n}")
edit(${cpu}/repack.cpp "* ggml_repack_get_optimal_repack_type(" "{"
  "{ if (const auto * traits = ggml::cpu::repack::trimtab_traits(cur)) return traits;")
set(one_chunk "void forward_mul_mat_one_chunk(")
set(together "(NB_COLS == 16 && INTER_SIZE == 8 ? nrows - iter : 1)")  # It takes all that are left over from the fours.
edit(${cpu}/repack.cpp "${one_chunk}" "iter++" "iter += ${together}")
edit(${cpu}/repack.cpp "${one_chunk}" "1 /* nrows */" "${together}")
#    For the rest of repacked Q4_K, and for Q2_K: the kernel for one token rounds its integer sums once for each
#    block of 256 weights, and the kernel for four does so for each part of a block. Now both do the latter.
foreach(type q4_K q2_K)
  set(gemv "void ggml_gemv_${type}_8x8_q8_K(")
  edit(${cpu}/arch/x86/repack.cpp "${gemv}" "iacc_b = _mm256_add_epi32(iacc_b, iacc_sb);"
    "acc_row = _mm256_fmadd_ps(_mm256_cvtepi32_ps(iacc_sb), _mm256_mul_ps(col_scale_f32, row_scale_f32), acc_row);")
  edit(${cpu}/arch/x86/repack.cpp "${gemv}" "iacc_min_b = _mm256_add_epi32(iacc_min_b, iacc_min_sb);"
    "acc_min_rows = _mm256_fmadd_ps(_mm256_cvtepi32_ps(iacc_min_sb), _mm256_mul_ps(col_dmin_f32, row_scale_f32), acc_min_rows);")
endforeach()

# 6. x86, other K- and I-quants: from eight tokens up, the tiled kernel sums a block in integers and then rounds. The dot
#    products keep eight float sums instead. They now round as the tiles do, in their first lane.
set(quants ${cpu}/arch/x86/quants.c)
edit(${quants} "static inline int hsum_i32_8(" "\n}\n" [[
}
static inline __m256 add_block(__m256 total, ggml_half d, __m256i sums, ggml_half dmin, int mins, float scale) {
    float block = GGML_CPU_FP16_TO_FP32(d) * (float) hsum_i32_8(sums);
    if (mins) block = fmaf(-GGML_CPU_FP16_TO_FP32(dmin), (float) mins, block);
    return _mm256_setr_ps(fmaf(block, scale, _mm256_cvtss_f32(total)), 0, 0, 0, 0, 0, 0, 0);
}
]])
function(edit_dot type old new)
  edit(${quants} "void ggml_vec_dot_${type}_q8_K(" "${old}" "${new}")
endfunction()
set(by_address "_mm256_fmadd_ps(_mm256_broadcast_ss(&d), _mm256_cvtepi32_ps(sumi), acc)")
set(by_value "_mm256_fmadd_ps(vd, _mm256_cvtepi32_ps(sumi), acc)")
edit_dot(q2_K "_mm256_fmadd_ps(_mm256_broadcast_ss(&dmin), _mm256_cvtepi32_ps(prod), acc)" "acc")
edit_dot(q2_K "${by_address}" "add_block(acc, x[i].d, sumi, x[i].dmin, hsum_i32_8(prod), y[i].d)")
edit_dot(q3_K "${by_address}" "add_block(acc, x[i].d, sumi, 0, 0, y[i].d)")
edit_dot(q4_K "_mm_fmadd_ps(_mm_set1_ps(dmin), _mm_cvtepi32_ps(prod), acc_m)" "acc_m")
edit_dot(q4_K "${by_value}" "add_block(acc, x[i].d, sumi, x[i].dmin, hsum_i32_4(prod), y[i].d)")
edit_dot(q5_K "summs += dmin * _mm_extract_epi32(hsum, 0);" "")
edit_dot(q5_K "${by_value}" "add_block(acc, x[i].d, sumi, x[i].dmin, hsum_i32_4(prod), y[i].d)")
edit_dot(q6_K "${by_address}" "add_block(acc, x[i].d, sumi, 0, 0, y[i].d)")
foreach(type iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s)
  edit_dot(${type} "_mm256_fmadd_ps(_mm256_set1_ps(d), _mm256_cvtepi32_ps(_mm256_add_epi32(sumi1, sumi2)), accumf)"
    "add_block(accumf, x[i].d, _mm256_add_epi32(sumi1, sumi2), 0, 0, y[i].d)")
endforeach()
edit_dot(iq4_xs "_mm256_fmadd_ps(_mm256_set1_ps(GGML_CPU_FP16_TO_FP32(x[ibl].d)*y[ibl].d)," "add_block(accum, x[ibl].d,")
edit_dot(iq4_xs "_mm256_cvtepi32_ps(_mm256_add_epi32(sumi1, sumi2)), accum)" "_mm256_add_epi32(sumi1, sumi2), 0, 0, y[ibl].d)")
#    Only some compilers fuse this multiplication and addition by themselves.
edit(${cpu}/tiled/tiled-kernel.cpp "void tiled_run_micro_vnni_8x16("
  "_mm512_add_ps(_mm512_load_ps(p), _mm512_mul_ps(result, d1_vec))" "_mm512_fmadd_ps(result, d1_vec, _mm512_load_ps(p))")
#    There are no tiles where the dot products are left as they were: without AVX2, and for the one-bit types.
edit(${cpu}/tiled/tiled.cpp "ggml_tiled_matmul_forced" "!defined(__AVX512VNNI__) && !defined(__AVX2__) && !defined(__AVX__)" "!defined(__AVX2__)")
edit(${cpu}/tiled/tiled.cpp "// Supported quant types" "case GGML_TYPE_IQ1_S:" "")
edit(${cpu}/tiled/tiled.cpp "// Supported quant types" "case GGML_TYPE_IQ1_M:" "")

# 7. Arm with i8mm: an even number of tokens takes dot products that work on two at once, and round otherwise.
edit(${cpu}/ggml-cpu.c "void ggml_compute_forward_mul_mat(" "type_traits_cpu[src0->type].nrows" "1")

# 8. Arm with i8mm, repacked Q4_K and Q5_K: the kernel for four tokens rounds once for each block, with the mins first,
#    and the kernel for one does so for each part of a block. Now both do the former.
set(arm ${cpu}/arch/arm/repack.cpp)
function(edit_arm_gemv type old new)
  edit(${arm} "void ggml_gemv_${type}_8x8_q8_K(" "${old}" "${new}")
endfunction()
set(subtract_mins "acc_f32[0] = vmlsq_f32(acc_f32[0], vcvtq_f32_s32(bias_acc[0]), sb_min_0);
  acc_f32[1] = vmlsq_f32(acc_f32[1], vcvtq_f32_s32(bias_acc[1]), sb_min_1);")
set(add_sums "acc_f32[0] = vmlaq_f32(acc_f32[0], vcvtq_f32_s32(sums[0]), sb_scale_0);
  acc_f32[1] = vmlaq_f32(acc_f32[1], vcvtq_f32_s32(sums[1]), sb_scale_1);")
foreach(type q4_K q5_K)
  edit_arm_gemv(${type} "float32x4_t q8_d " "int32x4_t sums[2] = {}; float32x4_t q8_d ")
  foreach(half 0 1)  # These floats are whole numbers under 2^24, so they convert back exactly.
    edit_arm_gemv(${type} "acc_f32[i] = vfmaq_f32(acc_f32[i], sb_scale, sumf_${half});"
      "sums[i] = vaddq_s32(sums[i], vcvtq_s32_f32(sumf_${half}));")
  endforeach()
endforeach()
edit_arm_gemv(q4_K "}  // for b" "${add_sums} }")
edit_arm_gemv(q5_K "float32x4_t q8_d " "int32x4_t bias_acc[2] = {}; float32x4_t q8_d ")
edit_arm_gemv(q5_K "acc_f32[i]           = vmlsq_f32(acc_f32[i], sb_min, bias_f32);" "bias_acc[i] = vaddq_s32(bias_acc[i], bias);")
edit_arm_gemv(q5_K "}  // for b" "${subtract_mins} ${add_sums} }")

# 9. Arm, repacked weights: some kernels fuse a multiplication and an addition, and others leave that to the compiler.
#    Now all fuse. Two kernels for SVE round in orders of their own, and give way to those for NEON.
edit(${arm} "#include" "#define UNUSED GGML_UNUSED"
  "#define UNUSED GGML_UNUSED\n#define vmlaq_f32 vfmaq_f32\n#define vmlsq_f32 vfmsq_f32")
edit(${arm} "void ggml_gemv_q6_K_8x4_q8_K(" "vaddq_f32(acc_f32[0], w_0123)" "vfmaq_f32(acc_f32[0], vcvtq_f32_s32(acc[0]), sb_scale_0)")
edit(${arm} "void ggml_gemv_q6_K_8x4_q8_K(" "vaddq_f32(acc_f32[1], w_4567)" "vfmaq_f32(acc_f32[1], vcvtq_f32_s32(acc[1]), sb_scale_1)")
edit_arm_gemv(q6_K "vaddq_f32(acc_f32[0], vcombine_f32(w_01, w_23))"
  "vfmaq_f32(acc_f32[0], vcvtq_f32_s32(vcombine_s32(acc[0], acc[1])), sb_scale_0)")
edit_arm_gemv(q6_K "vaddq_f32(acc_f32[1], vcombine_f32(w_45, w_67))"
  "vfmaq_f32(acc_f32[1], vcvtq_f32_s32(vcombine_s32(acc[2], acc[3])), sb_scale_1)")
foreach(kernel gemv_q8_0_4x8_q8_0 gemm_q4_K_8x8_q8_K)
  edit(${arm} "void ggml_${kernel}(" "defined(__ARM_FEATURE_SVE)" "0")
endforeach()

# 10. With one cache for all sequences, a cell that has slid from its window is overwritten even while others are free,
#     and its sequence can then no longer be cut back to it. Free cells now go first.
edit(src/llama-kv-cache.cpp "llama_kv_cache::find_slot(" "!can_use && cells.seq_count(idx) == 1"
  "!can_use && cells.seq_count(idx) == 1 && cells.get_used() + n_tokens > cells.size()")
