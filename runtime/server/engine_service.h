// The moiety.v1.Engine service.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/engine/engine.h"
#include "runtime/server/access.h"

namespace moiety {

// What Status says that the engine does not know.
struct EngineFacts {
  std::string version;
  std::string model;
  std::string device;
  int ranks = 1;
};

// Sees every submission, on any thread, and returns the sink to use in place of the one given.
using SinkWrapper = std::function<OutputSink(const std::vector<Request>&, OutputSink)>;

// It must outlive Engine::Run and its listener.
std::unique_ptr<grpc::Service> MakeEngineService(Engine& engine, const Access& access, EngineFacts facts,
                                                 SinkWrapper wrap);

}  // namespace moiety
