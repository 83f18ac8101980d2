"""A ggml back end whose devices pass for GPUs. Each has a name and a set amount of memory, and runs the CPU's kernels.

It is made of copies of the CPU's own structures, with a few functions replaced. They follow ggml-backend-impl.h.
"""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    addressof,
    c_bool,
    c_char_p,
    c_int,
    c_size_t,
    c_void_p,
    cast,
    create_string_buffer,
)

from trimtab.local.engines.llamacpp.library import native, start

_CPU, _GPU = 0, 1
_kept = []  # A model that was dropped may be freed at any later time.


def _pointers(names):
    return [(name, c_void_p) for name in names.split()]


class _Registration(Structure):
    _fields_ = (("version", c_int), *_pointers("name count device function context"))


class _Device(Structure):
    _fields_ = _pointers(
        "name description memory type properties start buffer_type host_buffer_type buffer_from_host supports_op "
        "supports_buffer_type offloads_op new_event free_event wait_for_event registration context"
    )


class _Properties(Structure):
    _fields_ = (*_pointers("name description free total"), ("type", c_int), ("id", c_char_p), ("can", c_bool * 5))


class _BufferType(Structure):
    _fields_ = _pointers("name allocate allocate_n alignment max_size size size_n is_host device context")


class _Buffer(Structure):
    _fields_ = (("free", c_void_p), ("functions", c_void_p * 13), *_pointers("type context"), ("size", c_size_t))


class _Stream(Structure):
    _fields_ = (("guid", c_void_p), ("functions", c_void_p * 16), ("device", c_void_p))


def _function(work, result, *parameters):
    """Each of ggml's takes its own object first."""
    _kept.append(CFUNCTYPE(result, c_void_p, *parameters)(work))
    return cast(_kept[-1], c_void_p)


def _constant(value, result=c_void_p):
    return _function(lambda _: value, result)


def _text(text):
    _kept.append(create_string_buffer(text.encode()))
    return _constant(addressof(_kept[-1]))


def _copy(kind, address):
    _kept.append(kind.from_buffer_copy(kind.from_address(address)))
    return _kept[-1]


class StandInCard:
    """`hidden` bytes of its memory are said to be free, but cannot be had: as if another program took them."""

    def __init__(self, name, size, hidden=0):
        start()
        self.size = size
        self.hidden = hidden
        self.used = 0
        self._cpu = native("ggml", "ggml_backend_dev_by_type", c_void_p, c_int)(_CPU)
        self._cpu_buffers = native("ggml-base", "ggml_backend_cpu_buffer_type", c_void_p)()
        self.device = device = _copy(_Device, self._cpu)
        self._buffers = buffers = _copy(_BufferType, self._cpu_buffers)
        buffers.name = device.name = device.description = _text(name)
        buffers.allocate = _function(self._allocate, c_void_p, c_size_t)
        buffers.is_host = None
        buffers.device = addressof(device)
        device.memory = _function(self._tell_memory, None, POINTER(c_size_t), POINTER(c_size_t))
        device.type = _constant(_GPU, c_int)
        device.properties = _function(self._tell_properties, None, POINTER(_Properties))
        device.start = _function(self._start, c_void_p, c_char_p)
        device.buffer_type = _constant(addressof(buffers))
        device.supports_buffer_type = _function(lambda _, kind: kind == addressof(buffers), c_bool, c_void_p)

    def _tell_memory(self, _, free, total):
        free[0] = self.size - self.used
        total[0] = self.size

    def _tell_properties(self, _, properties):
        native("ggml-base", "ggml_backend_dev_get_props", None, c_void_p, c_void_p)(self._cpu, properties)
        properties[0].type = _GPU
        properties[0].can[2] = False  # It cannot use a mapped file in place.

    def _start(self, _, settings):
        stream = native("ggml-base", "ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)(self._cpu, settings)
        _Stream.from_address(stream).device = addressof(self.device)
        return stream

    def _allocate(self, _, size):
        if self.used + size > self.size - self.hidden:
            return None
        allocate = native("ggml-base", "ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)
        buffer = _Buffer.from_address(allocate(self._cpu_buffers, size))
        free_on_cpu = CFUNCTYPE(None, c_void_p)(buffer.free)

        def free(address):
            self.used -= size
            free_on_cpu(address)

        self.used += size
        buffer.free = _function(free, None)
        buffer.type = addressof(self._buffers)
        return addressof(buffer)


def plug_in(cards):
    """Returns a function that takes them out again."""
    registration = _copy(_Registration, cards[0].device.registration)
    registration.name = _text("stand-in")
    registration.count = _constant(len(cards), c_size_t)
    registration.device = _function(lambda _, index: addressof(cards[index].device), c_void_p, c_size_t)
    for card in cards:
        card.device.registration = addressof(registration)
    native("ggml", "ggml_backend_register", None, c_void_p)(addressof(registration))
    return lambda: native("ggml", "ggml_backend_unload", None, c_void_p)(addressof(registration))
