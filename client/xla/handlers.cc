#include "client/xla/handlers.h"

#include <exception>
#include <thread>
#include <utility>
#include <vector>

#include "client/xla/device_rendezvous.h"
#include "client/xla/lent_group.h"
#include "gradbus.h"
#include "xla/ffi/api/ffi.h"

namespace gradbus::ffi {
namespace {

// A collective as a compiled program describes it. It may outlive the handler's call frame.
struct Collective {
  gradbus_op op = GRADBUS_OP_INIT;
  std::vector<gradbus_tensor> tensors;
  int32_t world_size = 0;  // What the shapes were computed for, or 0 if they suit any.
  DeviceCall call;
};

gradbus_tensor TensorOf(const Collective& collective, const xla::ffi::AnyBuffer& input,
                        const xla::ffi::AnyBuffer& output) {
  const uint32_t kind = collective.op.kind;
  const xla::ffi::AnyBuffer& whole = kind == GRADBUS_ALL_GATHER ? output : input;
  gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
  tensor.input = input.untyped_data();
  tensor.output = output.untyped_data();
  tensor.count = whole.element_count();
  if ((kind == GRADBUS_ALL_GATHER || kind == GRADBUS_REDUCE_SCATTER) && tensor.count != 0) {
    const uint64_t rows = whole.dimensions().front();
    tensor.chunk = gradbus_chunk(rows, collective.world_size, 0).end * (tensor.count / rows);
  }
  return tensor;
}

xla::ffi::Error RunCollective(const Collective& collective) {
  const std::shared_ptr<LentGroup> group = LentGroup::Find(collective.call.group);
  if (!group) return LentGroup::LeftError();
  gradbus_op op = collective.op;
  op.tensors = collective.tensors.data();
  op.tensor_count = collective.tensors.size();
  const auto run = [&] { return group->Run(op, collective.world_size); };
  if (collective.call.devices == 1) return run();
  return RunOnFirstDevice(collective.call, run, [&] { return group->Check(); });
}

void Complete(xla::ffi::Promise promise, xla::ffi::Error outcome) {
  if (outcome.success()) {
    promise.SetAvailable();
  } else {
    promise.SetError(std::move(outcome));
  }
}

xla::ffi::Future Start(void* stream, xla::ffi::RunId run, int32_t ordinal, xla::ffi::Token,
                       xla::ffi::Token, xla::ffi::RemainingArgs inputs,
                       xla::ffi::Result<xla::ffi::Token>, xla::ffi::Result<xla::ffi::Token>,
                       xla::ffi::RemainingRets outputs, int64_t group, int32_t devices,
                       int32_t world_size, int32_t kind, int32_t reduction, int32_t type,
                       int32_t reduce_type, int32_t root, double scale) {
  const xla::ffi::Promise promise;
  xla::ffi::Future future(promise);
  try {
    Collective collective;
    collective.call = {group, run.run_id, ordinal, devices};
    collective.world_size = world_size;
    collective.op.kind = kind;
    collective.op.reduction = reduction;
    collective.op.input_type = type;
    collective.op.output_type = type;
    collective.op.reduce_type = reduce_type;
    collective.op.root = root;
    collective.op.scale = scale;
    collective.op.stream = stream;
    for (size_t i = 0; i < outputs.size(); ++i) {
      collective.tensors.push_back(TensorOf(collective, *inputs.get<xla::ffi::AnyBuffer>(i),
                                            **outputs.get<xla::ffi::AnyBuffer>(i)));
    }
    if (devices == 1) {
      Complete(promise, RunCollective(collective));
    } else {
      // XLA's thread must go on, since another device may wait for it in a collective of XLA's own.
      std::thread([promise, collective = std::move(collective)] {
        Complete(promise, RunCollective(collective));
      }).detach();
    }
  } catch (const std::exception& error) {
    Complete(promise, {xla::ffi::ErrorCode::kResourceExhausted, error.what()});
  }
  return future;
}

// Adds the parameters of Start that follow the stream.
template <class Binding>
auto BindCollective(Binding binding) {
  return std::move(binding)
      .template Ctx<xla::ffi::RunId>()
      .template Ctx<xla::ffi::DeviceOrdinal>()
      .template Arg<xla::ffi::Token>()
      .template Arg<xla::ffi::Token>()
      .RemainingArgs()
      .template Ret<xla::ffi::Token>()
      .template Ret<xla::ffi::Token>()
      .RemainingRets()
      .template Attr<int64_t>("group")
      .template Attr<int32_t>("devices")
      .template Attr<int32_t>("world_size")
      .template Attr<int32_t>("kind")
      .template Attr<int32_t>("reduction")
      .template Attr<int32_t>("type")
      .template Attr<int32_t>("reduce_type")
      .template Attr<int32_t>("root")
      .template Attr<double>("scale");
}

}  // namespace

XLA_FFI_Error* HostCollective(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      BindCollective(xla::ffi::Ffi::Bind())
          .To([](auto... arguments) { return Start(nullptr, std::move(arguments)...); })
          .release();
  return handler->Call(frame);
}

XLA_FFI_Error* GpuCollective(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      BindCollective(xla::ffi::Ffi::Bind().Ctx<xla::ffi::PlatformStream<void*>>())
          .To(Start)
          .release();
  return handler->Call(frame);
}

}  // namespace gradbus::ffi
