// Checks the arrays of an operation, and describes them as the tensors of gradbus.h.
#pragma once

#include <gradbus.h>

#include <cstdint>
#include <vector>

#include "client/python/module/python.h"
#include "client/python/module/view.h"

namespace gradbus::python {

// The arrays of one gradbus_tensor. One of which this rank has no elements may be missing.
struct TensorViews {
  ViewRef input;
  ViewRef output;
  ViewRef accumulator;  // Contiguous.
};

// An operation that is ready to submit, except for its pointers.
struct Operation {
  gradbus_op op = GRADBUS_OP_INIT;
  std::vector<gradbus_tensor> tensors;
  std::vector<TensorViews> views;  // One for each tensor.
};

// Builds one rank's part of one operation. Wherever it takes arrays, it takes one or a list.
class OperationBuilder {
 public:
  // `handle` is the Python object whose `invalid_argument` makes the errors.
  OperationBuilder(PyObject* handle, int rank, int world_size, gradbus_kind kind,
                   uint64_t timeout_ms, void* stream);

  gradbus_op& op() { return operation_.op; }
  void SetReduction(uint32_t reduction, uint32_t reduce_type, double scale);

  // Adds arrays that go in and come out whole. If `outputs` is None, they do so in place.
  void AddWhole(PyObject* inputs, PyObject* outputs);
  // Adds whole arrays and this rank's chunks of them. Each of the last two may be None, as may
  // `chunks` for gradients that only accumulate.
  void AddChunked(PyObject* wholes, PyObject* chunks, PyObject* owners, PyObject* shard_sizes);
  // Gives each gradient that has been added its accumulator.
  void AddAccumulators(PyObject* accumulators);
  // Adds the moves of a scatter. A route is (source, destination or None, elements).
  void AddMoves(PyObject* inputs, PyObject* outputs, PyObject* routes);
  void AddMessage(PyObject* array);

  // Sets the types from the arrays.
  Operation Finish();

 private:
  template <class... Values>
  [[noreturn]] void Refuse(const char* format, Values... values) const;
  ViewRef Required(PyObject* array) const;
  ViewRef Optional(PyObject* array) const;
  int32_t Rank(PyObject* number, const char* role) const;
  int32_t ShardSize(PyObject* shard_sizes, Py_ssize_t index, Py_ssize_t arrays) const;
  uint64_t ChunkElements(const ViewRef& whole, int shard_size, int rank) const;
  void CheckLengths(Py_ssize_t first, Py_ssize_t second) const;
  void CheckSize(const char* role, Py_ssize_t index, const ViewRef& view, uint64_t expected) const;
  void MergeType(uint32_t& type, const ViewRef& view) const;
  gradbus_tensor& Add(ViewRef input, ViewRef output, uint64_t count);

  PyObject* handle_;
  int rank_;
  int world_size_;
  Operation operation_;
};

}  // namespace gradbus::python
