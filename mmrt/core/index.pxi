# A package's index, used where it lies. docs/format.md gives the layout.
# Uses allocation.pxi: Allocation; tensor.pxi: Tensor.

from cpython.unicode cimport PyUnicode_DecodeUTF8

FORMAT_VERSION = 2  # the highest that is read
cdef const char* SIGNATURE = b"\x89MMRT\r\n\x1a"
MAGIC = SIGNATURE[:8]
FOOTER_SIZE = sizeof(Footer)

# Section names start with a byte that UTF-8 never uses, so no tensor's name can be taken for one.
cdef bytes SECTION = b"\xff"

cdef enum:
    MAX_PROBES = 1024  # in a table that is half full, only names that were chosen to collide come near this

ctypedef struct Entry:
    uint64_t offset
    uint64_t nbytes
    uint64_t checksum
    uint64_t record  # where its sizes and then its name lie, from the start of the index
    uint32_t name_size
    uint16_t dtype
    uint16_t rank

ctypedef struct Footer:
    uint64_t body_size
    uint64_t tensors
    uint64_t entries  # the tensors, then the sections
    uint64_t slots
    uint64_t metadata_size
    uint64_t directory_checksum
    char content_id[16]
    uint32_t check
    uint32_t version
    char magic[8]


cdef uint32_t hash_bytes(const char* text, size_t size) noexcept nogil:
    """64-bit FNV-1a, folded to 32 bits."""
    cdef uint64_t state = 0xCBF29CE484222325ULL
    cdef size_t i
    for i in range(size):
        state = (state ^ <uint8_t>text[i]) * 0x100000001B3ULL
    return <uint32_t>(state ^ (state >> 32))


cdef uint32_t footer_check(const Footer* footer) noexcept nogil:
    return hash_bytes(<const char*>footer, <const char*>&footer.check - <const char*>footer)


cdef bytes encode_name(str name, bint section):
    cdef bytes encoded = name.encode("utf-8", "surrogatepass")
    return SECTION + encoded if section else encoded


def find_index(Allocation file not None, str path):
    """Return the index of `file`, or None if no footer stands before its directory."""
    cdef uint64_t size = file.nbytes, end
    if size < sizeof(Footer) + 8:
        return None
    memcpy(&end, file.data + size - 8, 8)
    if not sizeof(Footer) <= end <= size - 8 or memcmp(file.data + end - 8, SIGNATURE, 8):
        return None
    cdef Index index = Index.__new__(Index)
    cdef Footer* footer = &index.footer
    memcpy(footer, file.data + end - sizeof(Footer), sizeof(Footer))
    if footer.version > FORMAT_VERSION:
        raise UnimplementedError(
            f"{path} has format version {footer.version}, and this mmrt reads up to {FORMAT_VERSION}. Upgrade mmrt."
        )
    if (
        footer.version == 0
        or footer.check != footer_check(footer)
        or footer.body_size > end - sizeof(Footer)
        or not footer.tensors <= footer.entries < footer.slots <= footer.body_size
        or footer.slots & (footer.slots - 1)
        or footer.metadata_size > footer.body_size
        or footer.entries * sizeof(Entry) + footer.slots * 4 + footer.metadata_size > footer.body_size
    ):
        raise DataLossError(f"{path} is damaged: the footer of its index is corrupt")
    index.file, index.path = file, path
    index.offset = end - sizeof(Footer) - footer.body_size
    index.directory_offset = end
    index.body = file.data + index.offset
    return index


@cython.no_gc
cdef class Index:
    """Names to tensors, in constant time. The footer is checked when it is found, and an entry when it is read."""

    cdef Footer footer
    cdef const char* body
    cdef Allocation file
    cdef str path
    cdef readonly uint64_t offset, directory_offset

    def __len__(self):
        return self.footer.tensors

    @property
    def version(self):
        return self.footer.version

    @property
    def content_id(self):
        return self.footer.content_id[:16]

    @property
    def directory_checksum(self):
        return self.footer.directory_checksum

    def checked_bytes(self):
        """Return the bytes of which the content id is the hash."""
        return self.file.slice(self.offset, self.footer.body_size)

    def metadata_bytes(self):
        cdef uint64_t start = self.footer.entries * sizeof(Entry) + self.footer.slots * 4
        return self.body[start:start + self.footer.metadata_size]

    cdef damaged(self, uint64_t position):
        return DataLossError(f"{self.path} is damaged: entry {position} of its index is corrupt")

    cdef unknown_dtype(self, uint64_t position, code):
        """A later mmrt may have written it, if the index matches its checksum."""
        import xxhash

        if xxhash.xxh3_128_digest(self.checked_bytes()) != self.content_id:
            return self.damaged(position)
        name = self.names(True)[position]
        return UnimplementedError(f"{self.path}: {name!r} has dtype number {code}, which is unknown. Upgrade mmrt.")

    cdef const char* read_entry(self, uint64_t position, Entry* entry) except NULL:
        """Fill `entry`, and return where its name lies."""
        if position >= self.footer.entries:
            raise self.damaged(position)
        memcpy(entry, self.body + position * sizeof(Entry), sizeof(Entry))
        cdef uint64_t size = self.footer.body_size, record_size = <uint64_t>entry.name_size + 8 * entry.rank
        if entry.rank > MAX_RANK or entry.record > size or record_size > size - entry.record:
            raise self.damaged(position)
        return self.body + entry.record + 8 * entry.rank

    cdef object read_shape(self, uint64_t position, const Entry* entry, int64_t* dims):
        """Fill `dims`, and return the entry's dtype."""
        memcpy(dims, self.body + entry.record, 8 * entry.rank)
        dtype = dtypes.BY_CODE.get(entry.dtype)
        if dtype is None:
            raise self.unknown_dtype(position, entry.dtype)
        cdef int64_t itemsize = dtype.itemsize
        if (
            not itemsize
            or entry.offset % 64
            or entry.offset > self.offset
            or entry.nbytes > self.offset - entry.offset
            or byte_size(dims, entry.rank, itemsize) != <int64_t>entry.nbytes
        ):
            raise self.damaged(position)
        return dtype

    cdef str read_name(self, uint64_t position, Entry* entry, uint64_t* room):
        """Take the name out of `room`, so that a small index cannot list one long name many times over."""
        cdef const char* name = self.read_entry(position, entry)
        if entry.name_size > room[0]:
            raise self.damaged(position)
        room[0] -= entry.name_size
        cdef bint skip = position >= self.footer.tensors and entry.name_size > 0
        try:
            return PyUnicode_DecodeUTF8(name + skip, entry.name_size - skip, "surrogatepass")
        except UnicodeDecodeError:
            raise self.damaged(position) from None

    def find(self, str name not None, bint section=False):
        """Return the position of a tensor or section, or -1."""
        cdef bytes key = encode_name(name, section)
        cdef const char* table = self.body + self.footer.entries * sizeof(Entry)
        cdef const char* stored
        cdef uint64_t first = hash_bytes(key, len(key)), probe
        cdef uint32_t slot
        cdef Entry entry
        for probe in range(min(self.footer.slots, <uint64_t>MAX_PROBES)):
            memcpy(&slot, table + 4 * ((first + probe) & (self.footer.slots - 1)), 4)
            if not slot:
                break
            stored = self.read_entry(slot - 1, &entry)
            if entry.name_size == len(key) and not memcmp(stored, <char*>key, entry.name_size):
                return slot - 1
        return -1

    def tensor(self, uint64_t position, quantization=None):
        cdef Entry entry
        cdef int64_t dims[MAX_RANK]
        self.read_entry(position, &entry)
        dtype = self.read_shape(position, &entry, dims)
        shape = [dims[axis] for axis in range(entry.rank)]
        return Tensor.__new__(Tensor, self.file, dtype, shape, entry.offset, quantization)

    cpdef tuple region(self, uint64_t position):
        """Return an entry's offset, length and checksum."""
        cdef Entry entry
        self.read_entry(position, &entry)
        if entry.offset > self.offset or entry.nbytes > self.offset - entry.offset:
            raise self.damaged(position)
        return entry.offset, entry.nbytes, entry.checksum

    def regions(self, bint sections=False):
        """Return the `region` of each tensor that has bytes, and on request of each such section."""
        cdef uint64_t position, count = self.footer.entries if sections else self.footer.tensors
        return [region for region in [self.region(position) for position in range(count)] if region[1]]

    def names(self, bint sections=False):
        """Return the tensors' names in the order written, followed on request by the sections'."""
        cdef Entry entry
        cdef uint64_t position, room = self.footer.body_size
        cdef uint64_t count = self.footer.entries if sections else self.footer.tensors
        return [self.read_name(position, &entry, &room) for position in range(count)]

    def arrays(self):
        """Return a NumPy view of every tensor, by name."""
        cdef Entry entry
        cdef int64_t dims[MAX_RANK]
        cdef uint64_t position, room = self.footer.body_size
        cdef dict arrays = {}
        for position in range(self.footer.tensors):
            name = self.read_name(position, &entry, &room)
            dtype = self.read_shape(position, &entry, dims)
            arrays[name] = array_over(self.file, self.file.data + entry.offset, dtype.numpy, entry.rank, dims)
        return arrays
