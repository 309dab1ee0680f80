# Building an index, with no Python object kept per tensor but its name.
# Uses index.pxi: SIGNATURE, MAX_PROBES, Entry and more.

from cpython.bytearray cimport PyByteArray_AS_STRING


@cython.final
cdef class IndexBuilder:
    cdef tuple tables  # the entries of tensors, and of sections
    cdef bytearray records
    cdef set keys

    def __cinit__(self):
        self.tables, self.records, self.keys = (bytearray(), bytearray()), bytearray(), set()

    def has(self, str name not None, bint section):
        return encode_name(name, section) in self.keys

    def add(self, str name not None, bint section, dtype, tuple shape, offset, nbytes, checksum):
        cdef bytes key = encode_name(name, section)
        cdef Entry entry = Entry(offset, nbytes, checksum, len(self.records), len(key), dtype.code, len(shape))
        cdef int64_t dims[MAX_RANK]
        for axis, size in enumerate(shape[:MAX_RANK]):
            dims[axis] = size
        self.records += (<char*>dims)[:8 * min(entry.rank, MAX_RANK)] + key
        self.tables[section].extend((<char*>&entry)[:sizeof(Entry)])
        self.keys.add(key)

    def body(self, bytes metadata not None):
        """Return the index up to its footer."""
        cdef uint64_t count = len(self.keys), slots = slots_for(count), position, first, slot
        cdef uint64_t records = count * sizeof(Entry) + slots * 4 + len(metadata)
        cdef bytearray body = bytearray().join([*self.tables, bytes(slots * 4), metadata, self.records])
        body += bytes(-len(body) & 7)
        cdef char* start = PyByteArray_AS_STRING(body)
        cdef Entry* entry = <Entry*>start
        cdef uint32_t* table = <uint32_t*>(entry + count)
        for position in range(count):
            entry.record += records
            first = slot = hash_bytes(start + entry.record + 8 * entry.rank, entry.name_size)
            while table[slot & (slots - 1)]:
                slot += 1
            if slot - first >= MAX_PROBES:
                raise ResourceExhaustedError(f"more than {MAX_PROBES} of the tensors' names have hashes that collide")
            table[slot & (slots - 1)] = position + 1
            entry += 1
        return body

    def footer(self, body_size, metadata_size, directory_checksum, bytes content_id not None, version):
        cdef Footer footer
        footer.body_size, footer.metadata_size = body_size, metadata_size
        footer.tensors, footer.entries = len(self.tables[0]) // sizeof(Entry), len(self.keys)
        footer.slots, footer.version = slots_for(footer.entries), version
        footer.directory_checksum = directory_checksum
        memcpy(footer.content_id, <char*>content_id, min(len(content_id), 16))
        memcpy(footer.magic, SIGNATURE, 8)
        footer.check = footer_check(&footer)
        return (<char*>&footer)[:sizeof(Footer)]


cdef uint64_t slots_for(uint64_t count) noexcept:
    cdef uint64_t slots = 2
    while slots < 2 * count:
        slots *= 2
    return slots
