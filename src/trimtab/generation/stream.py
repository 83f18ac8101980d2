from trimtab.backends.local.stream import Stream as Stream
