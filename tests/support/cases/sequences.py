"""TensorLists, optionals and TensorArrays. A case fetches what it reads from them, as a handle cannot be fetched."""

from importlib import import_module

import numpy as np

from tests.support.cases import TESTED_ELSEWHERE, case


class Raw:
    """`tf.raw_ops`, imported on first use, as this module is also collected where TensorFlow is absent."""

    def __getattr__(self, op):
        return getattr(import_module("tensorflow").raw_ops, op)


raw = Raw()
NUMBERS = ("f4", "f2", "i8", "?")  # TensorFlow has no zero for an array of strings
VERBS = ("", "Read", "Write", "Gather", "Scatter", "Concat", "Split", "Size", "Close")
TESTED_ELSEWHERE |= {f"TensorArray{verb}V2" for verb in VERBS}  # TensorFlow no longer builds them


class Elements:
    """Draws elements of one dtype and shape, and descriptions of that shape that leave parts out."""

    def __init__(self, d, least=0, kinds=(*NUMBERS, "S")):
        self.d, self.shape, self.kind = d, d.shape(least, 2), d.pick(*kinds)
        self.dtype = "string" if self.kind == "S" else np.dtype(self.kind).name

    def draw(self, *leading, skip=0):
        return raw.Identity(input=self.d.array(*leading, *self.shape[skip:], dtype=self.kind))

    def vague(self):
        return [self.d.pick(size, -1) for size in self.shape] if self.d.chance(0.7) else -1

    def vague_tensor(self):
        return np.int32(self.vague())

    def vague_attribute(self):
        sizes = self.vague()
        return None if sizes == -1 else [None if size < 0 else size for size in sizes]

    def listed(self, count):
        return raw.TensorListFromTensor(tensor=self.draw(count), element_shape=self.vague_tensor())

    def sparse(self):
        """Return a list of five elements, of which two are set."""
        handle = raw.TensorListReserve(element_shape=self.vague_tensor(), num_elements=5, element_dtype=self.dtype)
        for index in self.d.rng.permutation(5)[:2]:
            handle = raw.TensorListSetItem(input_handle=handle, index=int(index), item=self.draw())
        return handle

    def stack(self, handle, known=False):
        shape = np.int32(self.shape) if known else self.vague_tensor()
        return raw.TensorListStack(input_handle=handle, element_shape=shape, element_dtype=self.dtype)

    def array(self, size, **options):
        return raw.TensorArrayV3(size=size, dtype=self.dtype, **{"element_shape": self.vague_attribute()} | options)

    def gather(self, handle, flow, indices, **options):
        return raw.TensorArrayGatherV3(
            handle=handle, indices=np.int32(indices), flow_in=flow, dtype=self.dtype, **options
        )


@case("TensorListFromTensor TensorListStack TensorListLength TensorListElementShape")
def from_tensor(d):
    e, count = Elements(d), d.pick(0, 1, 4)
    handle = e.listed(count)
    shape = raw.TensorListElementShape(input_handle=handle, shape_type=d.pick("int32", "int64"))
    return e.stack(handle, known=not count), raw.TensorListLength(input_handle=handle), shape


@case("TensorListReserve TensorListSetItem TensorListGetItem TensorListGather")
def set_and_get(d):
    e = Elements(d)
    versions = [e.sparse()]
    for _ in range(14):
        source = versions[-1] if d.chance(0.8) else d.pick(*versions)
        grows = d.chance(0.2)
        index = d.size(9 if grows else 5) - 1
        versions.append(
            raw.TensorListSetItem(input_handle=source, index=index, item=e.draw(), resize_if_index_out_of_bounds=grows)
        )
    given = {"element_shape": e.vague_tensor(), "element_dtype": e.dtype}
    items = [raw.TensorListGetItem(input_handle=each, index=d.size(5) - 1, **given) for each in versions[::-1]]
    gathered = raw.TensorListGather(input_handle=versions[3], indices=[4, 0, 1, 2, 3, 0], **given)
    return items, gathered, [e.stack(each) for each in versions]


@case("EmptyTensorList TensorListPushBack TensorListPopBack")
def push_and_pop(d):
    e = Elements(d)
    handle = raw.EmptyTensorList(element_shape=e.vague_tensor(), max_num_elements=d.pick(-1, 12), element_dtype=e.dtype)
    versions, popped, size = [handle], [], 0
    for _ in range(12):
        if size and d.chance(0.4):
            handle, item = raw.TensorListPopBack(input_handle=handle, element_shape=-1, element_dtype=e.dtype)
            popped.append(item)
            size -= 1
        else:
            handle, size = raw.TensorListPushBack(input_handle=handle, tensor=e.draw()), size + 1
        versions.append(handle)
    unset = raw.TensorListPopBack(input_handle=e.sparse(), element_shape=np.int32(e.shape), element_dtype=e.dtype)[1]
    return popped, unset, [e.stack(each, known=True) for each in versions[::-1]]


@case("TensorListScatter TensorListScatterV2 TensorListScatterIntoExistingList")
def scatter(d):
    e = Elements(d)
    # TensorFlow aborts on a gap that a scatter leaves past the end of an existing list.
    given = {"tensor": e.draw(3), "indices": np.int32(d.rng.integers(0, 6, 3))}
    made = [
        raw.TensorListScatter(element_shape=e.vague_tensor(), **given),
        raw.TensorListScatterV2(element_shape=e.vague_tensor(), num_elements=d.pick(-1, 8), **given),
        raw.TensorListScatterIntoExistingList(input_handle=(before := e.sparse()), **given),
    ]
    return [e.stack(each) for each in (*made, before)]


@case("TensorListResize TensorListConcatLists")
def resize(d):
    e = Elements(d)
    handle = e.listed(3)
    resized = raw.TensorListResize(input_handle=handle, size=d.pick(0, 2, 3, 6))
    both = raw.TensorListConcatLists(input_a=resized, input_b=handle, element_dtype=e.dtype)
    return e.stack(both), e.stack(resized, known=True), e.stack(handle)


@case("TensorListSplit TensorListConcat TensorListConcatV2")
def split_and_concat(d):
    e, lengths = Elements(d, 1), d.rng.integers(0, 4, d.pick(0, 1, 4))
    ragged = np.int32([-1, *e.shape[1:]])
    handle = raw.TensorListSplit(tensor=e.draw(lengths.sum(), skip=1), element_shape=ragged, lengths=lengths)
    longer = raw.TensorListResize(input_handle=handle, size=len(lengths) + 1)
    given = {"element_dtype": e.dtype, "element_shape": ragged}
    return (
        raw.TensorListConcat(input_handle=handle, element_dtype=e.dtype, element_shape=[None, *e.shape[1:]]),
        raw.TensorListConcatV2(input_handle=longer, leading_dims=np.int64([*lengths, 2]), **given),
        raw.TensorListConcatV2(input_handle=e.sparse(), leading_dims=np.int64([]), **given),
    )


@case("OptionalFromValue OptionalNone OptionalHasValue OptionalGetValue")
def optionals(d):
    e = Elements(d)
    full = raw.OptionalFromValue(components=[e.draw(), d.array(2)])
    values = raw.OptionalGetValue(
        optional=full, output_types=[e.dtype, "float32"], output_shapes=[e.vague_attribute(), [2]]
    )
    return values, [raw.OptionalHasValue(optional=each) for each in (full, raw.OptionalNone())]


@case("TensorArrayV3 TensorArrayWriteV3 TensorArrayReadV3 TensorArraySizeV3 TensorArrayCloseV3")
def write_and_read(d):
    e, dynamic, clears = Elements(d, 0, NUMBERS), d.chance(), d.chance()
    handle, flow = e.array(
        1 if dynamic else 6, dynamic_size=dynamic, clear_after_read=clears, identical_element_shapes=True
    )
    for index in (4, 0, 2):
        flow = raw.TensorArrayWriteV3(handle=handle, index=index, value=e.draw(), flow_in=flow)
    indices = [0, 1, 4] if clears else [0, 1, 4, 0, 1]
    read = [raw.TensorArrayReadV3(handle=handle, index=index, flow_in=flow, dtype=e.dtype) for index in indices]
    size = raw.TensorArraySizeV3(handle=handle, flow_in=flow)
    with (
        size.graph.control_dependencies([*read, size]),
        size.graph.control_dependencies([raw.TensorArrayCloseV3(handle=handle)]),
    ):
        return read, raw.Identity(input=size)


@case("TensorArrayScatterV3 TensorArrayGatherV3")
def scatter_and_gather(d):
    e, dynamic = Elements(d, 0, NUMBERS), d.chance()
    handle, flow = e.array(0 if dynamic else 5, dynamic_size=dynamic)
    flow = raw.TensorArrayScatterV3(handle=handle, indices=[4, 0, 2], value=e.draw(3), flow_in=flow)
    return (
        e.gather(handle, flow, [2, 4], element_shape=e.vague_attribute()),
        e.gather(handle, flow, d.pick([], [1, 0, 3]), element_shape=e.shape),
    )


@case("TensorArraySplitV3 TensorArrayConcatV3")
def split_and_concat_array(d):
    e, lengths, dynamic = Elements(d, 1, NUMBERS), d.rng.integers(0, 4, d.pick(0, 1, 4)), d.chance()
    handle, flow = e.array(0 if dynamic else len(lengths), dynamic_size=dynamic, element_shape=None)
    flow = raw.TensorArraySplitV3(handle=handle, value=e.draw(lengths.sum(), skip=1), lengths=lengths, flow_in=flow)
    return raw.TensorArrayConcatV3(handle=handle, flow_in=flow, dtype=e.dtype, element_shape_except0=e.shape[1:])
