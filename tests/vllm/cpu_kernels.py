"""A general plug-in with which vLLM's CUDA wheel runs on a CPU: PyTorch in place of the C++ that the wheel lacks."""

import os

import torch


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """A cache is [block, head, place in the block, feature], and a slot of -1 is padding."""
    block_size = key_cache.shape[2]
    for row, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            block, place = divmod(slot, block_size)
            key_cache[block, :, place] = key[row]
            value_cache[block, :, place] = value[row]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    group_size = query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        first, end = query_start_loc[request : request + 2].tolist()
        positions = torch.arange(length)
        blocks = block_table[request, positions // key_cache.shape[2]].long()
        places = positions % key_cache.shape[2]
        keys = key_cache[blocks, :, places].repeat_interleave(group_size, dim=1)
        values = value_cache[blocks, :, places].repeat_interleave(group_size, dim=1)
        scores = torch.einsum("qhd,khd->hqk", query[first:end], keys) * scale
        future = positions > positions[length - (end - first) :, None]
        output[first:end] = torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), values)


def mend_interpreter():
    """Triton's interpreter makes integers of `mask & scalar`, and its loads and stores want booleans."""
    from triton.runtime import interpreter

    def with_boolean_mask(method, place):
        def call(*arguments):
            mask = arguments[place]
            mended = interpreter.TensorHandle(mask.data != 0, mask.dtype)
            return method(*arguments[:place], mended, *arguments[place + 1 :])

        return call

    builder = interpreter.InterpreterBuilder
    builder.create_masked_load = with_boolean_mask(builder.create_masked_load, 2)
    builder.create_masked_store = with_boolean_mask(builder.create_masked_store, 3)


def install():
    from vllm import _cpu_ops

    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attention
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    torch.ops._C.init_cpu_memory_env = lambda _: None
    mend_interpreter()
    if os.environ.get("INTERPRET_TRIMTABS_KERNELS"):
        from trimtab.sampling import gpu

        gpu.works_on = lambda device: True
