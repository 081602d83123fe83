#pragma once

#include <cstdint>
#include <functional>

#include "xla/ffi/api/ffi.h"

namespace gradbus::ffi {

// One device's call of a collective, in a program that runs on several devices of this process.
struct DeviceCall {
  int64_t group = 0;
  int64_t run = 0;  // Names one execution of the program, whose collectives run one at a time.
  int32_t ordinal = 0;
  int32_t devices = 1;
};

// Waits for the calls of all the devices. The one with the lowest ordinal then calls `run`, and all
// return its outcome. While a device is missing, an error from `check` ends the wait.
xla::ffi::Error RunOnFirstDevice(const DeviceCall& call,
                                 const std::function<xla::ffi::Error()>& run,
                                 const std::function<xla::ffi::Error()>& check);

}  // namespace gradbus::ffi
