#include "client/python/module/tensor_reader.h"

#include <array>
#include <cstddef>
#include <memory>

#include "client/python/module/binding.h"
#include "client/python/module/dtypes.h"
#include "client/python/module/view.h"

namespace gradbus::python {
namespace {

// Reads tensors through DLPack's C exchange API, which PyTorch offers from 2.10 on.
class TensorReader {
 public:
  TensorReader(PyObject* tensor_class, PyObject* parameter_class, PyObject* describe)
      : classes_{Ref::Borrow(tensor_class), Ref::Borrow(parameter_class)},
        describe_(Ref::Borrow(describe)),
        is_neg_(Attribute(tensor_class, "is_neg")),
        storage_(Attribute(tensor_class, "untyped_storage")),
        export_(ExportOf(tensor_class)) {}

  static TensorReader& Of(PyObject* capsule) {
    return *static_cast<TensorReader*>(PyCapsule_GetPointer(capsule, nullptr));
  }

  Ref Views(PyObject* tensors, bool rows) {
    const Items items(tensors);
    const Py_ssize_t count = items.size();
    Ref views = Ref::Steal(PyList_New(count));
    for (Py_ssize_t i = 0; i < count; ++i) {
      const Ref tensor = items[i];
      const bool described = tensor.get() == Py_None || IsView(tensor.get());
      Ref view = described ? tensor : PlainView(tensor.get(), rows).ref();
      if (!view) view = Call(describe_, tensor, rows);
      PyList_SetItem(views.get(), i, view.Release());
    }
    return views;
  }

 private:
  // Returns NULL if the class has no such API, in which case Python describes every tensor.
  static DLPackDLTensorFromPyObjectNoSync ExportOf(PyObject* tensor_class) {
    constexpr const char* kAttribute = "__dlpack_c_exchange_api__";
    constexpr const char* kName = "dlpack_exchange_api";
    if (PyObject_HasAttrString(tensor_class, kAttribute) == 0) return nullptr;
    const Ref capsule = Attribute(tensor_class, kAttribute);
    if (PyCapsule_IsValid(capsule.get(), kName) == 0) return nullptr;
    auto* api = static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.get(), kName));
    while (api != nullptr && api->version.major != DLPACK_MAJOR_VERSION) api = api->prev_api;
    if (api == nullptr) return nullptr;
    return reinterpret_cast<DLPackExchangeAPI*>(api)->dltensor_from_py_object_no_sync;
  }

  // Returns no view unless the tensor's memory holds its elements as they are, one after another.
  ViewRef PlainView(PyObject* tensor, bool rows) const {
    const auto* const type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    if (export_ == nullptr || (type != classes_[0].get() && type != classes_[1].get())) return {};
    DLTensor plain{};  // NOLINT(bugprone-invalid-enum-default-initialization): filled below.
    if (export_(tensor, &plain) != 0) {
      PyErr_Clear();
      return {};
    }
    int64_t count = 1;
    for (int axis = plain.ndim - 1; axis >= 0; --axis) {
      if (plain.shape[axis] != 1 && plain.strides[axis] != count) return {};
      count *= plain.shape[axis];
    }
    const int64_t first_axis = plain.ndim == 0 ? 1 : plain.shape[0];
    const uint32_t dtype = DTypeCode(plain.dtype);
    const bool on_gpu = plain.device.device_type == kDLCUDA;
    if (dtype == 0 || (!on_gpu && plain.device.device_type != kDLCPU)) return {};
    // A tensor whose storage has been freed has its offset for an address.
    const auto address = reinterpret_cast<uintptr_t>(plain.data);
    if (address < kLowestAddress || Call(is_neg_, tensor).get() != Py_False) return {};
    // The view holds the storage, since the caller may rebind `tensor.data` meanwhile.
    ViewRef view = ViewRef::New(Call(storage_, tensor));
    view->address = static_cast<std::byte*>(plain.data) + plain.byte_offset;
    view->count = count;
    view->rows = rows ? first_axis : count;
    view->dtype = dtype;
    view->on_gpu = on_gpu;
    return view;
  }

  static constexpr uintptr_t kLowestAddress = 1 << 22;

  std::array<Ref, 2> classes_;  // Subclasses may mean something else by their memory.
  Ref describe_;
  Ref is_neg_;
  Ref storage_;
  DLPackDLTensorFromPyObjectNoSync export_;
};

Ref NewTensorReader(PyObject* tensor_class, PyObject* parameter_class, PyObject* describe) {
  static PyMethodDef views = Bind<&TensorReader::Views>("views_of");
  auto reader = std::make_unique<TensorReader>(tensor_class, parameter_class, describe);
  const Ref capsule = Ref::Steal(
      PyCapsule_New(reader.get(), nullptr, [](PyObject* self) { delete &TensorReader::Of(self); }));
  std::ignore = reader.release();
  return Ref::Steal(PyCFunction_NewEx(&views, capsule.get(), nullptr));
}

}  // namespace

void AddTensorReader(PyObject* module) {
  static std::array functions = {Bind<NewTensorReader>("tensor_reader"), PyMethodDef{}};
  if (PyModule_AddFunctions(module, functions.data()) != 0) throw PythonError();
}

}  // namespace gradbus::python
