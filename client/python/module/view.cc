#include "client/python/module/view.h"

#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "client/python/module/binding.h"
#include "client/python/module/dtypes.h"

namespace gradbus::python {
namespace {

PyTypeObject* view_class = nullptr;

// An export of the buffer protocol.
struct Buffer : Py_buffer {
  explicit Buffer(PyObject* object) : Py_buffer() {
    if (PyObject_GetBuffer(object, this, PyBUF_RECORDS_RO) != 0) throw PythonError();
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(this); }

  // Returns the gradbus_dtype, or 0 if there is none.
  uint32_t dtype() const {
    static_assert(std::endian::native == std::endian::little);
    std::string_view text = format != nullptr ? format : "B";
    if (text.find_first_of("@=<") == 0) text.remove_prefix(1);
    const auto among = [&](const char* letters) { return text.find_first_of(letters) == 0; };
    if (text.size() != 1 || !among("bhilqnBHILQNcefd")) return 0;
    uint8_t kind = kDLUInt;
    if (among("bhilqn")) kind = kDLInt;
    if (among("efd")) kind = kDLFloat;
    return DTypeCode({kind, static_cast<uint8_t>(8 * itemsize), 1});
  }
};

// Returns no view unless the array is a contiguous buffer of a known type.
ViewRef ViewOfBuffer(PyObject* array) {
  // The memoryview holds the export, which also stops the array from being resized.
  PyObject* const memory = PyObject_CheckBuffer(array) ? PyMemoryView_FromObject(array) : nullptr;
  if (memory == nullptr) {
    PyErr_Clear();
    return {};
  }
  ViewRef view = ViewRef::New(Ref::Steal(memory));
  const Buffer buffer(memory);
  view->dtype = buffer.dtype();
  if (view->dtype == 0 || PyBuffer_IsContiguous(&buffer, 'C') == 0) return {};
  view->address = buffer.buf;
  view->count = buffer.len / buffer.itemsize;
  view->rows = buffer.ndim == 0 ? 1 : buffer.shape[0];
  view->readonly = buffer.readonly != 0;
  return view;
}

int InitView(PyObject* self, PyObject* arguments, PyObject*) {
  auto& view = *reinterpret_cast<View*>(self);
  PyObject* owner = nullptr;
  uintptr_t address = 0;
  std::array<int, 3> flags{};
  if (PyArg_ParseTuple(arguments, "OkIkkppp", &owner, &address, &view.dtype, &view.count,
                       &view.rows, flags.data(), &flags[1], &flags[2]) == 0) {
    return -1;
  }
  view.address = std::bit_cast<void*>(address);
  view.on_gpu = flags[0] != 0;
  view.readonly = flags[1] != 0;
  view.contiguous = flags[2] != 0;
  Py_DecRef(std::exchange(view.owner, Py_NewRef(owner)));
  return 0;
}

void DeleteView(PyObject* self) {
  Py_DecRef(reinterpret_cast<View*>(self)->owner);
  FreeInstance(self);
}

Ref DescribeBuffer(PyObject* memory) {
  const Buffer buffer(memory);
  return Tuple(reinterpret_cast<uintptr_t>(buffer.buf), buffer.dtype());
}

Ref DescribeCapsule(PyObject* capsule) {
  const bool versioned = PyCapsule_IsValid(capsule, "dltensor_versioned") != 0;
  void* const pointer =
      PyCapsule_GetPointer(capsule, versioned ? "dltensor_versioned" : "dltensor");
  if (pointer == nullptr) throw PythonError();
  const auto* const managed = static_cast<DLManagedTensorVersioned*>(pointer);
  // Only the version is sure to be where this expects it.
  if (versioned && managed->version.major != DLPACK_MAJOR_VERSION) {
    const Ref message = Ref::Steal(PyUnicode_FromFormat(
        "the array is exported as DLPack %u.%u, but gradbus reads version %d; pass an array of "
        "another library, or upgrade gradbus",
        managed->version.major, managed->version.minor, DLPACK_MAJOR_VERSION));
    Raise(Call(Import("gradbus._errors", "UnsupportedError"), message));
  }
  const DLTensor& tensor =
      versioned ? managed->dl_tensor : static_cast<DLManagedTensor*>(pointer)->dl_tensor;
  const auto axes = [&](const int64_t* values) {
    return TupleOf(std::span(values, values != nullptr ? tensor.ndim : 0));
  };
  return Tuple(
      reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset, DTypeCode(tensor.dtype),
      Tuple(tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes), axes(tensor.shape),
      axes(tensor.strides), versioned && (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0);
}

struct Axis {
  int64_t size;
  int64_t stride;
};

// Copies runs of `bytes` to or from `packed`, in row-major order. Returns the end of those copied.
std::byte* CopyAxes(std::byte* strided, std::span<const Axis> axes, size_t bytes, std::byte* packed,
                    bool pack) {
  if (axes.empty()) {
    std::memcpy(pack ? packed : strided, pack ? strided : packed, bytes);
    return packed + bytes;
  }
  for (int64_t i = 0; i < axes[0].size; ++i)
    packed = CopyAxes(strided + (i * axes[0].stride), axes.subspan(1), bytes, packed, pack);
  return packed;
}

void CopyStrided(std::byte* strided, int64_t itemsize, PyObject* shape, PyObject* strides,
                 std::byte* packed, bool pack) {
  const Items sizes(shape);
  const Items steps(strides);
  std::vector<Axis> axes;
  axes.reserve(sizes.size());
  for (Py_ssize_t i = 0; i < sizes.size(); ++i)
    axes.push_back({FromPython<int64_t>(sizes[i].get()), FromPython<int64_t>(steps[i].get())});
  int64_t run = itemsize;
  for (; !axes.empty() && axes.back().stride == run; axes.pop_back()) run *= axes.back().size;
  WithoutGil([&] { return CopyAxes(strided, axes, run, packed, pack); });
}

}  // namespace

bool IsView(PyObject* object) { return PyObject_TypeCheck(object, view_class) != 0; }

ViewRef ViewRef::New(Ref owner) {
  ViewRef view(Ref::Steal(PyType_GenericAlloc(view_class, 0)));
  view->owner = owner.Release();
  view->contiguous = true;
  return view;
}

ViewRef ViewRef::Of(PyObject* array, void* stream) {
  if (array == Py_None) return {};
  if (IsView(array)) return ViewRef(Ref::Borrow(array));
  if (ViewRef view = ViewOfBuffer(array)) return view;
  const Ref view =
      Call(Import("gradbus._views", "view_of"), array, reinterpret_cast<uintptr_t>(stream));
  return Of(view.get(), stream);
}

void AddViews(PyObject* module) {
  static auto members = std::to_array<PyMemberDef>({
      {"address", T_ULONG, offsetof(View, address), READONLY, nullptr},
      {"count", T_ULONG, offsetof(View, count), READONLY, nullptr},
      {"rows", T_ULONG, offsetof(View, rows), READONLY, nullptr},
      {"dtype", T_UINT, offsetof(View, dtype), READONLY, nullptr},
      {"on_gpu", T_BOOL, offsetof(View, on_gpu), READONLY, nullptr},
      {"readonly", T_BOOL, offsetof(View, readonly), READONLY, nullptr},
      {"contiguous", T_BOOL, offsetof(View, contiguous), READONLY, nullptr},
      {},
  });
  std::array slots = {Slot(Py_tp_new, PyType_GenericNew), Slot(Py_tp_init, InitView),
                      Slot(Py_tp_dealloc, DeleteView), Slot(Py_tp_members, members.data()),
                      PyType_Slot{}};
  view_class = AddClass(module, "gradbus._C.View", sizeof(View), slots.data());
  static std::array functions = {Bind<DescribeBuffer>("describe_buffer"),
                                 Bind<DescribeCapsule>("describe_capsule"),
                                 Bind<CopyStrided>("copy_strided"), PyMethodDef{}};
  if (PyModule_AddFunctions(module, functions.data()) != 0) throw PythonError();
}

}  // namespace gradbus::python
