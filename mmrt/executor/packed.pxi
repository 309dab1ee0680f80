# The form in which a package stores plans: as JSON would hold them, but with bytes, and read with nothing to import.
# An item is a tag and a 64-bit word, or a capital tag and one byte. That is a number, or the length of the text, bytes
# or items that follow.
# Uses no other include.

cdef enum:
    DEEPEST_PACKED = 600  # each of a graph's nested loops takes four levels
    LOWER_CASE = 0x20     # the bit that a capital letter lacks

cdef tuple SINGLETONS = (None, False, True, ...)


def pack(item):
    """Return `item` as bytes. Lists become tuples, and a dict's keys must be str."""
    cdef bytearray packed = bytearray()
    pack_into(packed, item)
    return bytes(packed)


cdef int pack_into(bytearray packed, item) except -1:
    cdef double number
    cdef word count
    data, parts = b"", ()
    if item is None or item is ... or type(item) is bool:
        tag, count = b"o", SINGLETONS.index(item)
    elif isinstance(item, int):
        tag, count = b"i", item
    elif isinstance(item, float):
        tag, number = b"f", item
        memcpy(&count, &number, sizeof(word))
    elif isinstance(item, (str, bytes)):
        tag, data = (b"b", item) if isinstance(item, bytes) else (b"s", item.encode(errors="surrogatepass"))
        count = len(data)
    elif isinstance(item, dict):
        tag, count, parts = b"d", len(item), [part for pair in item.items() for part in pair]
    elif isinstance(item, (list, tuple)):
        tag, count, parts = b"t", len(item), item
    else:
        raise TypeError(f"a {type(item).__name__} cannot be stored")
    packed += (tag.upper() + bytes([count]) if 0 <= count < 256 else tag + (<char*>&count)[: sizeof(word)]) + data
    for part in parts:
        pack_into(packed, part)
    return 0


def unpack(bytes packed not None):
    """Return what `pack` was given. Raise ValueError if it did not write these bytes."""
    cdef const char* next = packed
    return unpack_from(&next, next + len(packed), 0)


cdef object unpack_from(const char** next, const char* end, int depth):
    cdef word count = 0
    cdef double number
    if next[0] == end or depth > DEEPEST_PACKED:
        raise ValueError("it ends early, or nests too deeply")
    cdef char tag = next[0][0] | LOWER_CASE
    cdef ssize width = sizeof(word) if tag == next[0][0] else 1
    if end - next[0] <= width:
        raise ValueError("it ends early")
    memcpy(&count, next[0] + 1, width)
    next[0] += 1 + width
    if tag == b"i":
        return count
    if tag == b"f":
        memcpy(&number, &count, sizeof(word))
        return number
    if tag == b"o" and 0 <= count < len(SINGLETONS):
        return SINGLETONS[count]
    if not 0 <= count <= end - next[0]:
        raise ValueError("it ends early")
    if tag == b"t":
        return tuple([unpack_from(next, end, depth + 1) for _ in range(count)])
    if tag == b"d":
        items = [unpack_from(next, end, depth + 1) for _ in range(2 * count)]
        return dict(zip(map(str.__str__, items[::2]), items[1::2]))
    if tag not in b"sb":
        raise ValueError("an item is of no known kind")
    next[0] += count
    data = (next[0] - count)[:count]
    return data if tag == b"b" else data.decode("utf-8", "surrogatepass")
