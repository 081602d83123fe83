#include "client/python/module/operation.h"

#include <algorithm>
#include <utility>

#include "client/python/module/binding.h"
#include "client/python/module/dtypes.h"

namespace gradbus::python {
namespace {

uint64_t ChunkLength(uint64_t count, int shard_size, int rank) {
  const gradbus_range range = gradbus_chunk(count, shard_size, rank);
  return range.end - range.begin;
}

// Takes any integer, and returns the nearest one that fits.
Py_ssize_t Clamped(PyObject* number) {
  const Py_ssize_t value = PyNumber_AsSsize_t(number, nullptr);
  if (value == -1 && PyErr_Occurred()) throw PythonError();
  return value;
}

}  // namespace

OperationBuilder::OperationBuilder(PyObject* handle, int rank, int world_size, gradbus_kind kind,
                                   uint64_t timeout_ms, void* stream)
    : handle_(handle), rank_(rank), world_size_(world_size) {
  op().kind = kind;
  op().timeout_ms = timeout_ms;
  op().stream = stream;
}

template <class... Values>
void OperationBuilder::Refuse(const char* format, Values... values) const {
  const Ref cause = Ref::Steal(PyUnicode_FromFormat(format, values...));
  Raise(Call(Attribute(handle_, "invalid_argument"), cause));
}

void OperationBuilder::SetReduction(uint32_t reduction, uint32_t reduce_type, double scale) {
  op().reduction = reduction;
  op().reduce_type = reduce_type;
  op().scale = scale;
}

void OperationBuilder::AddWhole(PyObject* inputs, PyObject* outputs) {
  const Items sources(inputs);
  const Items targets(outputs);
  if (outputs != Py_None) CheckLengths(sources.size(), targets.size());
  for (Py_ssize_t i = 0; i < sources.size(); ++i) {
    const ViewRef source = Required(sources[i].get());
    ViewRef target = outputs == Py_None ? source : Optional(targets[i].get());
    CheckSize("output", i, target, source->count);
    Add(source, std::move(target), source->count);
  }
}

void OperationBuilder::AddChunked(PyObject* wholes, PyObject* chunks, PyObject* owners,
                                  PyObject* shard_sizes) {
  const bool gather = op().kind == GRADBUS_ALL_GATHER;
  const bool absent = (op().flags & GRADBUS_NO_SYNC) != 0;
  const Items whole_items(wholes);
  const Items chunk_items(chunks);
  const Items owner_items(owners);
  const Py_ssize_t arrays = whole_items.size();
  if (!absent) CheckLengths(arrays, chunk_items.size());
  if (owners != Py_None && owner_items.size() != arrays)
    Refuse("%zd arrays have %zd owners; pass one for each", arrays, owner_items.size());
  if (owners != Py_None && shard_sizes != Py_None)
    Refuse("owners and shard_size both say who holds what; pass one of them");
  for (Py_ssize_t i = 0; i < arrays; ++i) {
    const ViewRef whole = Required(whole_items[i].get());
    const ViewRef own = Optional(chunk_items[i].get());
    gradbus_tensor& tensor = Add(gather ? own : whole, gather ? whole : own, whole->count);
    uint64_t expected = 0;
    if (owners == Py_None) {
      tensor.shard_size = ShardSize(shard_sizes, i, arrays);
      tensor.chunk = ChunkElements(whole, tensor.shard_size, 0);
      if (!absent) expected = ChunkElements(whole, tensor.shard_size, rank_);
    } else {
      tensor.first_rank = Rank(owner_items[i].get(), "an owner");
      tensor.chunk = whole->count;
      if (tensor.first_rank == rank_) expected = whole->count;
    }
    CheckSize(gather ? "input" : "output", i, own, expected);
  }
}

void OperationBuilder::AddAccumulators(PyObject* accumulators) {
  const Items items(accumulators);
  CheckLengths(std::ssize(operation_.views), items.size());
  for (Py_ssize_t i = 0; i < std::ssize(operation_.views); ++i) {
    const ViewRef& whole = operation_.views[i].input;
    ViewRef held = Optional(items[i].get());
    const uint64_t own = ChunkElements(whole, operation_.tensors[i].shard_size, rank_);
    CheckSize("accumulator", i, held, op().level == 1 ? whole->count : own);
    const uint32_t dtype = op().reduce_type != 0 ? op().reduce_type : whole->dtype;
    if (held && (held->dtype != dtype || held->readonly || !held->contiguous))
      Refuse("accumulator %zd must be a writable, contiguous %s array", i, DTypeName(dtype));
    operation_.views[i].accumulator = std::move(held);
  }
}

void OperationBuilder::AddMoves(PyObject* inputs, PyObject* outputs, PyObject* routes) {
  const Items sources(inputs);
  const Items targets(outputs);
  const Items moves(routes);
  for (Py_ssize_t i = 0; i < moves.size(); ++i) {
    const Ref move = moves[i];
    const Items route(move.get());
    const Py_ssize_t elements = Clamped(route[2].get());
    if (elements < 0) Refuse("move %zd has %zd elements; pass 0 or more", i, elements);
    const ViewRef sent = Optional(sources[i].get());
    const ViewRef received = Optional(targets[i].get());
    gradbus_tensor& tensor = Add(sent, received, elements);
    tensor.source = Rank(route[0].get(), "a source");
    uint64_t own = 0;
    if (route[1].get() == Py_None) {
      tensor.chunk = ChunkLength(elements, world_size_, 0);
      own = ChunkLength(elements, world_size_, rank_);
    } else {
      tensor.chunk = elements;
      tensor.first_rank = Rank(route[1].get(), "a destination");
      if (tensor.first_rank == rank_) own = elements;
    }
    CheckSize("input", i, sent, tensor.source == rank_ ? elements : 0);
    CheckSize("output", i, received, own);
  }
}

void OperationBuilder::AddMessage(PyObject* array) {
  const Items items(array);
  if (items.size() != 1) Refuse("a message has %zd arrays; send each by itself", items.size());
  const ViewRef view = Required(items[0].get());
  const bool sends = op().kind == GRADBUS_SEND;
  Add(sends ? view : ViewRef(), sends ? ViewRef() : view, view->count);
}

Operation OperationBuilder::Finish() {
  uint32_t inputs = 0;
  uint32_t outputs = 0;
  for (const TensorViews& views : operation_.views) {
    MergeType(inputs, views.input);
    MergeType(outputs, views.output);
    if (views.output && views.output->readonly)
      Refuse("an output is read-only or expanded; pass a writable array");
  }
  // A rank that owns nothing has no array to take one side's type from.
  op().input_type = inputs != 0 ? inputs : outputs;
  op().output_type = outputs != 0 ? outputs : inputs;
  return std::move(operation_);
}

ViewRef OperationBuilder::Required(PyObject* array) const {
  if (array == Py_None) Refuse("None is no array; pass one");
  return Optional(array);
}

ViewRef OperationBuilder::Optional(PyObject* array) const {
  return ViewRef::Of(array, operation_.op.stream);
}

int32_t OperationBuilder::Rank(PyObject* number, const char* role) const {
  const Py_ssize_t rank = Clamped(number);
  if (!std::in_range<int32_t>(rank))
    Refuse("%s is %S, which does not fit in 32 bits", role, number);
  return static_cast<int32_t>(rank);
}

int32_t OperationBuilder::ShardSize(PyObject* shard_sizes, Py_ssize_t index,
                                    Py_ssize_t arrays) const {
  if (shard_sizes == Py_None) return 0;
  const Items sizes(shard_sizes);
  const bool listed = !sizes.is_sequence() || sizes.size() == arrays;
  const Py_ssize_t size = listed ? Clamped(sizes[index].get()) : 0;
  if (size < 1 || world_size_ % size != 0) {
    Refuse(
        "shard_size is %S; it must divide the world size, %d, or list such a number for each of "
        "the %zd arrays",
        shard_sizes, world_size_, arrays);
  }
  return static_cast<int32_t>(size);
}

uint64_t OperationBuilder::ChunkElements(const ViewRef& whole, int shard_size, int rank) const {
  const uint64_t rows = ChunkLength(whole->rows, shard_size != 0 ? shard_size : world_size_, rank);
  return rows * (whole->count / std::max<uint64_t>(whole->rows, 1));
}

void OperationBuilder::CheckLengths(Py_ssize_t first, Py_ssize_t second) const {
  if (first == second) return;
  Refuse("one side has %zd arrays and the other %zd; pass an output for each input", first, second);
}

void OperationBuilder::CheckSize(const char* role, Py_ssize_t index, const ViewRef& view,
                                 uint64_t expected) const {
  if (view.count() == expected) return;
  Refuse("%s %zd has %lu elements, but must have %lu", role, index, view.count(), expected);
}

void OperationBuilder::MergeType(uint32_t& type, const ViewRef& view) const {
  if (!view) return;
  if (type != 0 && type != view->dtype) {
    Refuse("a list mixes %s and %s; use one operation for each type", DTypeName(type),
           DTypeName(view->dtype));
  }
  type = view->dtype;
}

gradbus_tensor& OperationBuilder::Add(ViewRef input, ViewRef output, uint64_t count) {
  gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
  tensor.count = count;
  operation_.views.push_back({std::move(input), std::move(output), {}});
  return operation_.tensors.emplace_back(tensor);
}

}  // namespace gradbus::python
