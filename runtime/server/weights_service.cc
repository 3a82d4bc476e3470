#include "runtime/server/weights_service.h"

#include <grpcpp/server_context.h>

#include <chrono>
#include <future>

#include "core/parallel_for.h"
#include "core/text.h"
#include "moiety/v1/engine.pb.h"
#include "moiety/v1/weights.grpc.pb.h"
#include "runtime/adapters/registry.h"
#include "runtime/engine/engine.h"
#include "runtime/server/access.h"
#include "runtime/server/report_reason.h"
#include "runtime/sync/base_reading.h"
#include "runtime/sync/coordinator.h"

namespace moiety {
namespace {

using grpc::ServerContext;

constexpr std::chrono::milliseconds kCallerCheckPeriod{20};
// A client's deadline passes a little before the server's copy of it does.
constexpr std::chrono::milliseconds kDeadlineSlack{250};

// Whether the caller has cancelled or disconnected. One whose deadline has passed may still ask again.
bool CallerLeft(const ServerContext& context) {
  return context.IsCancelled() && context.deadline() > std::chrono::system_clock::now() + kDeadlineSlack;
}

StatusOr<std::vector<TensorSpec>> ReadSpecs(const google::protobuf::RepeatedPtrField<v1::TensorSpec>& tensors) {
  int64_t count = tensors.size();
  for (const v1::TensorSpec& tensor : tensors) count += tensor.more_names_size();
  if (count > kMaxPushedTensors) return Invalid("a push has at most ", kMaxPushedTensors, " tensors");
  std::vector<TensorSpec> specs;
  specs.reserve(count);
  for (const v1::TensorSpec& tensor : tensors) {
    const std::optional<DType> dtype = ParseDType(tensor.dtype());
    if (!dtype) return Invalid("tensor ", Quoted(tensor.name()), " has the unknown type ", Quoted(tensor.dtype()));
    TensorSpec spec{.name = tensor.name(),
                    .dtype = *dtype,
                    .shape = {tensor.shape().begin(), tensor.shape().end()},
                    .delta = tensor.has_delta(),
                    .changed = tensor.delta().changed(),
                    .checksum = tensor.delta().checksum()};
    if (tensor.more_names_size() > 0) RETURN_IF_ERROR(CheckSpec(spec));  // Before its shape is multiplied.
    specs.push_back(spec);
    for (const std::string& name : tensor.more_names()) {
      spec.name = name;
      specs.push_back(spec);
    }
  }
  return specs;
}

StatusOr<RunningPolicy> ReadPolicy(const v1::BeginPushRequest& message) {
  switch (message.running()) {
    case v1::RUNNING_POLICY_UNSPECIFIED:
      return message.has_base() ? RunningPolicy::kKeep : RunningPolicy::kFinish;
    case v1::RUNNING_POLICY_FINISH:
      return RunningPolicy::kFinish;
    case v1::RUNNING_POLICY_KEEP:
      return RunningPolicy::kKeep;
    case v1::RUNNING_POLICY_RECOMPUTE:
      return RunningPolicy::kRecompute;
    case v1::RUNNING_POLICY_ABORT:
      return RunningPolicy::kAbort;
    default:
      return Invalid("unknown running policy ", static_cast<int>(message.running()));
  }
}

StatusOr<PushRequest> ReadRequest(const v1::BeginPushRequest& message) {
  if (!message.has_base() && !message.has_adapter()) return Invalid("a push needs a target: an adapter or the base");
  if (!message.same_tensors_as().empty() &&
      (message.has_base() || message.more_tensors() || message.tensors_size() > 0)) {
    return Invalid("same_tensors_as stands for all tensors of an adapter");
  }
  PushRequest request{.target = {.base = message.has_base(),
                                 .partial = message.base().partial(),
                                 .in_place = message.base().in_place(),
                                 .unshared = message.unshared(),
                                 .adapter = message.adapter().name(),
                                 .config = message.adapter().config_json(),
                                 .same_tensors_as = message.same_tensors_as()}};
  request.dry_run = message.dry_run();
  if (message.has_version()) request.version = message.version();
  if (message.has_if_version()) request.if_version = message.if_version();
  if (message.has_if_base_id()) request.if_base_id = message.if_base_id();
  if (message.idle_timeout_seconds() != 0) request.idle_timeout = message.idle_timeout_seconds();
  ASSIGN_OR_RETURN(request.running, ReadPolicy(message));
  return request;
}

void WriteMemory(const SharedFileAddress& address, v1::SharedMemory& message) {
  message.set_pid(address.pid);
  message.set_fd(address.fd);
  message.set_name(address.name);
}

void WriteDeclaration(const Declared& declared, v1::Declaration& message) {
  message.set_first_tensor(declared.first_tensor);
  for (const std::string& dtype : declared.stored_dtypes) message.add_stored_dtypes(dtype);
  for (const HostLayout& layout : declared.hosts) {
    v1::HostDeclaration& host = *message.add_hosts();
    host.mutable_offsets()->Add(layout.offsets.begin(), layout.offsets.end());
    WriteMemory(layout.file, *host.mutable_memory());
    WriteMemory(layout.transfer, *host.mutable_transfer_memory());
  }
}

class WeightsService final : public v1::Weights::Service {
 public:
  WeightsService(PushCoordinator& pushes, const Access& access)
      : pushes_(pushes), adapters_(pushes.context().adapters), access_(access) {}

  grpc::Status BeginPush(ServerContext* context, const v1::BeginPushRequest* message,
                         v1::BeginPushResponse* response) override {
    return Serve(*context, [&]() -> Status {
      ASSIGN_OR_RETURN(PushRequest request, ReadRequest(*message));
      ASSIGN_OR_RETURN(std::vector<TensorSpec> specs, ReadSpecs(message->tensors()));
      const PushSender sender{.address = context->peer(), .holds = message->held()};
      StatusOr<Begun> begun = pushes_.Begin(std::move(request), sender, std::move(specs), message->more_tensors());
      if (absl::IsNotFound(begun.status()) && !message->same_tensors_as().empty()) {
        return WithReason(begun.status(), reason::kTensorListUnknown);
      }
      if (!begun.ok() || message->dry_run()) return begun.status();
      if (context->IsCancelled()) return pushes_.Abandon(begun->id);  // Nobody will learn its id.
      response->set_push_id(begun->id);
      for (const std::string& address : pushes_.addresses()) response->add_hosts()->set_address(address);
      WriteDeclaration(begun->declared, *response->mutable_declaration());
      return OkStatus();
    });
  }

  grpc::Status HoldPush(ServerContext* context, grpc::ServerReader<v1::Heartbeat>* reader,
                        v1::HoldPushResponse*) override {
    return Serve(*context, [&]() -> Status {
      v1::Heartbeat first;
      if (!reader->Read(&first)) return Invalid("HoldPush needs a heartbeat that names the push");
      v1::Heartbeat next;
      do {
        RETURN_IF_ERROR(pushes_.Heartbeat(first.push_id(), first.holder()));
      } while (reader->Read(&next));
      return pushes_.Abandon(first.push_id());
    });
  }

  grpc::Status DeclareTensors(ServerContext* context, const v1::DeclareTensorsRequest* request,
                              v1::Declaration* response) override {
    return Serve(*context, [&]() -> Status {
      const BatchOptions options{.flush = request->flush(), .on_device = request->on_device()};
      ASSIGN_OR_RETURN(const Declared declared,
                       pushes_.Declare(request->push_id(), ReadSpecs(request->tensors()), options));
      WriteDeclaration(declared, *response);
      return OkStatus();
    });
  }

  grpc::Status FlushPush(ServerContext* context, const v1::FlushPushRequest* request, v1::FlushPushResponse*) override {
    return Serve(*context, [&] { return pushes_.Flush(request->push_id()); });
  }

  grpc::Status CommitPush(ServerContext* context, const v1::CommitPushRequest* request,
                          v1::CommitPushResponse* response) override {
    return Serve(*context, [&]() -> Status {
      ASSIGN_OR_RETURN(const Committed committed, CommitUnlessCallerLeaves(*context, request->push_id()));
      response->set_version(committed.version);
      response->set_commit_id(committed.commit_id);
      response->set_base_id(committed.base_id);
      response->set_quantised_elements(committed.quantised.elements);
      response->set_changed_codes(committed.quantised.changed_codes);
      response->set_device_bytes(committed.device_bytes);
      response->set_staging_seconds(committed.staging_seconds);
      response->set_switch_seconds(committed.switch_seconds);
      return OkStatus();
    });
  }

  grpc::Status AbortPush(ServerContext* context, const v1::AbortPushRequest* request, v1::AbortPushResponse*) override {
    return Serve(*context, [&] { return pushes_.Abort(request->push_id()); });
  }

  grpc::Status Checksums(ServerContext* context, const v1::ChecksumsRequest* request,
                         v1::ChecksumsResponse* response) override {
    return Serve(*context, [&]() -> Status {
      ASSIGN_OR_RETURN(const WeightChecksums sums,
                       ReadChecksums(pushes_.context(), {request->names().begin(), request->names().end()}));
      response->set_version(sums.version);
      for (const WeightChecksums::Tensor& sum : sums.tensors) {
        v1::TensorChecksum& tensor = *response->add_tensors();
        tensor.set_name(sum.name);
        tensor.set_dtype(NameOf(sum.dtype));
        tensor.mutable_shape()->Add(sum.shape.begin(), sum.shape.end());
        tensor.set_checksum(sum.checksum);
      }
      return OkStatus();
    });
  }

  grpc::Status CopyAdapter(ServerContext* context, const v1::CopyAdapterRequest* request,
                           v1::CopyAdapterResponse* response) override {
    return ChangeAdapter(context, request->source(), [&](StepContext& step) -> Status {
      ASSIGN_OR_RETURN(const int64_t version, adapters_.Copy(request->source(), request->destination()));
      step.AdapterChanged(request->destination(), RunningPolicy::kFinish);
      response->set_version(version);
      return OkStatus();
    });
  }

  grpc::Status UnloadAdapter(ServerContext* context, const v1::UnloadAdapterRequest* request,
                             v1::UnloadAdapterResponse*) override {
    return ChangeAdapter(context, request->name(), [&](StepContext& step) -> Status {
      RETURN_IF_ERROR(adapters_.Unload(request->name()));
      step.AdapterChanged(request->name(), RunningPolicy::kFinish);
      return OkStatus();
    });
  }

  grpc::Status PinAdapter(ServerContext* context, const v1::PinAdapterRequest* request,
                          v1::PinAdapterResponse*) override {
    return ChangeAdapter(context, request->name(),
                         [&](StepContext&) { return adapters_.Pin(request->name(), request->pinned()); });
  }

  grpc::Status ListAdapters(ServerContext* context, const v1::ListAdaptersRequest*,
                            v1::ListAdaptersResponse* response) override {
    return BetweenSteps(context, [&](StepContext&) {
      for (const AdapterListing& listing : adapters_.List()) {
        v1::LoadedAdapter& adapter = *response->add_adapters();
        adapter.set_name(listing.name);
        adapter.set_version(listing.version);
        adapter.set_pinned(listing.pinned);
        adapter.set_resident(listing.resident);
      }
      return OkStatus();
    });
  }

 private:
  template <typename Work>
  grpc::Status Serve(ServerContext& context, const Work& work) const {
    return access_.Serve(context, [&] { return ReportReason(context, work()); });
  }

  // A commit can wait long for running requests, and must not take effect once its trainer has died.
  StatusOr<Committed> CommitUnlessCallerLeaves(const ServerContext& context, const std::string& id) {
    std::future<StatusOr<Committed>> commit;
    RETURN_IF_ERROR(CatchExhaustion([&] {
      commit = std::async(std::launch::async, [&] { return pushes_.Commit(id); });
      return OkStatus();
    }));
    while (commit.wait_for(kCallerCheckPeriod) != std::future_status::ready && !context.IsCancelled()) {
    }
    if (CallerLeft(context)) pushes_.Abandon(id).IgnoreError();
    return commit.get();
  }

  grpc::Status BetweenSteps(ServerContext* context, const std::function<Status(StepContext&)>& task) {
    return access_.Serve(*context, [&] { return pushes_.context().engine.Call(task); });
  }

  // An unknown name is refused on this thread, since looking for a similar one would hold up a step.
  grpc::Status ChangeAdapter(ServerContext* context, const std::string& name,
                             const std::function<Status(StepContext&)>& task) {
    return Serve(*context, [&] {
      RETURN_IF_ERROR(adapters_.CheckLoaded(name));
      return pushes_.context().engine.Call(task);
    });
  }

  PushCoordinator& pushes_;
  AdapterRegistry& adapters_;
  const Access& access_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeWeightsService(PushCoordinator& pushes, const Access& access) {
  return std::make_unique<WeightsService>(pushes, access);
}

void AddOpenPushes(const PushCoordinator& pushes, v1::StatusResponse& status) {
  for (const PushListing& listing : pushes.List()) {
    v1::OpenPush& push = *status.add_open_pushes();
    push.set_push_id(listing.id);
    push.set_adapter(listing.adapter);
    push.set_in_place(listing.in_place);
    push.set_sender(listing.sender);
    push.set_age_seconds(listing.age_seconds);
  }
}

}  // namespace moiety
