// The gRPC service moiety.v1.Engine: generation, pause, sleep and status.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "moiety/v1/engine.pb.h"
#include "runtime/engine/engine.h"
#include "runtime/server/access.h"

namespace moiety {

// The parts of a Status reply that come from outside the Engine class.
struct EngineFacts {
  std::string version;
  std::string model;
  std::string device;
  int ranks = 1;
  // Optional. Adds what other services know, such as the open pushes. Called on any thread.
  std::function<void(v1::StatusResponse&)> add_status;
};

// Lets the metrics observe requests. It is called on any thread with each Generate call's requests and the sink for
// their outputs, and returns the sink that the engine should use instead.
using SinkWrapper = std::function<OutputSink(const std::vector<Request>&, OutputSink)>;

// The service must outlive both Engine::Run and the gRPC server that it is registered with.
std::unique_ptr<grpc::Service> MakeEngineService(Engine& engine, const Access& access, EngineFacts facts,
                                                 SinkWrapper wrap);

}  // namespace moiety
