// The interface through which the control service reaches the daemon.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>

namespace gradbus::v1 {
class AbortRequest;
class AbortResponse;
class ConfigChange;
class DiagnoseRequest;
class DiagnoseResponse;
class DrainRequest;
class DrainResponse;
class ExamineResponse;
class GetConfigResponse;
class GetStatusResponse;
class SetConfigRequest;
class TraceRequest;
class TraceResponse;
}  // namespace gradbus::v1

namespace gradbus::control {

struct Caller {
  bool Sees(uint32_t owner) const { return administrator || owner == user; }
  std::string title() const {
    return user ? "user " + std::to_string(*user) : "an administrator over TCP";
  }
  bool operator==(const Caller&) const = default;

  std::optional<uint32_t> user;  // Over TCP there is none.
  bool administrator = false;
};

class Refusal : public std::runtime_error {
 public:
  // These are gRPC's status codes.
  enum class Kind : uint8_t {
    kInvalid = 3,
    kNoSuchJob = 5,
    kTooMany = 8,
    kTooLate = 9,
    kStopping = 14
  };

  Refusal(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

// The calls of proto/control.proto. They come on many threads at once, and may throw a Refusal.
class Handler {
 public:
  virtual ~Handler() = default;

  virtual void GetStatus(const Caller& caller, v1::GetStatusResponse& report) = 0;
  virtual void Diagnose(const Caller& caller, const v1::DiagnoseRequest& request,
                        v1::DiagnoseResponse& report) = 0;
  virtual void Abort(const Caller& caller, const v1::AbortRequest& request,
                     v1::AbortResponse& report) = 0;
  // `send` returns false once the caller has gone.
  virtual void Trace(const Caller& caller, const v1::TraceRequest& request,
                     const std::function<bool(const v1::TraceResponse&)>& send) = 0;
  virtual void Examine(v1::ExamineResponse& report) = 0;
  virtual void GetConfig(v1::GetConfigResponse& report) = 0;

  // The service lets only administrators call these.
  virtual void Drain(const Caller& caller, const v1::DrainRequest& request,
                     v1::DrainResponse& report) = 0;
  virtual void SetConfig(const v1::SetConfigRequest& request, v1::ConfigChange& report) = 0;
  virtual void ReloadConfig(v1::ConfigChange& report) = 0;
};

}  // namespace gradbus::control
