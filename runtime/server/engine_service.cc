#include "runtime/server/engine_service.h"

#include <atomic>
#include <mutex>

#include "moiety/v1/engine.grpc.pb.h"
#include "runtime/server/backlog.h"
#include "runtime/server/messages.h"
#include "runtime/server/task_thread.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace moiety {
namespace {

constexpr int64_t kResponseBytes = 1 << 20;
constexpr int64_t kMaxBacklogBytes = int64_t{2} << 30;

// gRPC runs a stream's callbacks after the calls that cause them. ThreadSanitizer cannot see that order inside
// the library, so these two calls tell it.
#ifdef __SANITIZE_THREAD__
void HandToGrpc(void* stream) { __tsan_release(stream); }
void TakeFromGrpc(void* stream) { __tsan_acquire(stream); }
#else
void HandToGrpc(void* /*stream*/) {}
void TakeFromGrpc(void* /*stream*/) {}
#endif

// One Generate call. The step thread only adds to its backlog; encoding and writing happen elsewhere.
class GenerateStream final : public grpc::ServerWriteReactor<v1::GenerateResponse> {
 public:
  GenerateStream(Engine& engine, TaskThread& writer) : engine_(engine), writer_(writer) {}

  // The stream owns itself until gRPC is done with it, and the engine shares it while it has outputs to come.
  static GenerateStream* Start(Engine& engine, TaskThread& writer, const SinkWrapper& wrap, const grpc::Status& access,
                               const v1::GenerateRequest& message) {
    const auto stream = std::make_shared<GenerateStream>(engine, writer);
    stream->self_ = stream;
    stream->open_ = message.prompts_size();
    const grpc::Status started = access.ok() ? ToGrpc(stream->Submit(message, wrap)) : access;
    if (!started.ok()) stream->ending_ = started;
    stream->Pump();
    HandToGrpc(stream.get());
    return stream.get();
  }

  void OnWriteDone(bool ok) override {
    TakeFromGrpc(this);
    if (!ok) End(grpc::Status::CANCELLED);
    Pump();
    HandToGrpc(this);
  }
  void OnCancel() override {
    TakeFromGrpc(this);
    End(grpc::Status::CANCELLED);
    HandToGrpc(this);
  }
  void OnDone() override {
    TakeFromGrpc(this);
    const std::shared_ptr<GenerateStream> last = std::move(self_);
  }

 private:
  Status Submit(const v1::GenerateRequest& message, const SinkWrapper& wrap) {
    if (const int most = engine_.settings().max_queued_requests; message.prompts_size() > most) {
      return absl::ResourceExhaustedError(absl::StrCat(message.prompts_size(), " prompts exceed the queue of ", most,
                                                       "; send fewer at a time, or raise --max-queued-requests"));
    }
    ASSIGN_OR_RETURN(std::vector<Request> requests, RequestsOf(message));
    OutputSink sink = wrap(requests, [self = self_](Output output) { self->Receive(std::move(output)); });
    ASSIGN_OR_RETURN(ticket_, engine_.Submit(std::move(requests), std::move(sink)));
    return OkStatus();
  }

  void Receive(Output output) {
    std::unique_lock lock(mutex_);
    if (!ending_.ok()) return;
    if (output.last) --open_;
    backlog_.Add(std::move(output));
    WakePump();
    if (backlog_.bytes() <= kMaxBacklogBytes || ticket_ == 0) return;
    lock.unlock();
    End({grpc::RESOURCE_EXHAUSTED, "the client fell 2 GiB behind in reading its outputs"});
  }

  // Ends the call with an error, and cancels its unfinished requests.
  void End(const grpc::Status& cause) {
    const std::lock_guard lock(mutex_);
    if (!ending_.ok()) return;
    ending_ = cause;
    backlog_ = {};
    if (open_ > 0) engine_.Cancel(ticket_);
    WakePump();
  }

  // Has the writer thread call Pump, unless a call of it is queued or a write is in progress. Needs `mutex_` held.
  void WakePump() {
    if (!std::exchange(pumping_, true)) writer_.Post([this] { Pump(); });
  }

  // Starts the next write, or finishes the call. `pumping_` stays true from WakePump until there is nothing to write,
  // and for ever once the call is finished. So only one write is in progress, and no Pump is queued after the finish.
  void Pump() {
    std::unique_lock lock(mutex_);
    const grpc::Status ending = ending_;
    const std::vector<Output> outputs = backlog_.Take(kResponseBytes);
    const bool over = !ending.ok() || (open_ == 0 && backlog_.empty());
    if (outputs.empty() && !over) {
      pumping_ = false;
      return;
    }
    lock.unlock();
    if (outputs.empty()) {
      HandToGrpc(this);
      return Finish(ending);
    }
    response_.Clear();
    response_.set_moe_layers(engine_.limits().moe_layers);
    response_.set_top_k(engine_.limits().top_k);
    for (const Output& output : outputs) Fill(output, *response_.add_outputs());
    HandToGrpc(this);
    StartWrite(&response_);
  }

  Engine& engine_;
  TaskThread& writer_;
  std::shared_ptr<GenerateStream> self_;
  std::atomic<uint64_t> ticket_ = 0;
  v1::GenerateResponse response_;

  std::mutex mutex_;  // Guards the rest.
  Backlog backlog_;
  int open_ = 0;  // Requests without their last output.
  bool pumping_ = true;
  grpc::Status ending_;  // OK until End.
};

// Generate takes no thread while it waits. The other calls are few, and wait for the step thread.
class EngineService final : public v1::Engine::WithCallbackMethod_Generate<v1::Engine::Service> {
 public:
  EngineService(Engine& engine, const Access& access, EngineFacts facts, SinkWrapper wrap)
      : engine_(engine), access_(access), facts_(std::move(facts)), wrap_(std::move(wrap)) {}

  grpc::ServerWriteReactor<v1::GenerateResponse>* Generate(grpc::CallbackServerContext* context,
                                                           const v1::GenerateRequest* request) override {
    return GenerateStream::Start(engine_, writer_, wrap_, access_.CheckInstance(*context), *request);
  }

  grpc::Status Abort(grpc::ServerContext* context, const v1::AbortRequest* request,
                     v1::AbortResponse* response) override {
    if (request->all()) {
      if (grpc::Status admin = access_.RequireAdmin(*context); !admin.ok()) return admin;
    }
    return access_.Serve(*context, [&] {
      const StatusOr<int> aborted = request->all() ? engine_.AbortAll() : AbortNamed(*request);
      response->set_aborted(aborted.value_or(0));
      return aborted.status();
    });
  }

  grpc::Status Pause(grpc::ServerContext* context, const v1::PauseRequest*, v1::PauseResponse*) override {
    return access_.Serve(*context, [&] { return engine_.Pause(); });
  }

  grpc::Status Resume(grpc::ServerContext* context, const v1::ResumeRequest*, v1::ResumeResponse*) override {
    return access_.Serve(*context, [&] { return engine_.Resume(); });
  }

  grpc::Status Sleep(grpc::ServerContext* context, const v1::SleepRequest* request, v1::SleepResponse*) override {
    return access_.Serve(*context, [&] { return engine_.Sleep(request->level()); });
  }

  grpc::Status WakeUp(grpc::ServerContext* context, const v1::WakeUpRequest* request, v1::WakeUpResponse*) override {
    return access_.Serve(*context, [&] { return engine_.WakeUp({request->tags().begin(), request->tags().end()}); });
  }

  grpc::Status Status(grpc::ServerContext* context, const v1::StatusRequest*, v1::StatusResponse* response) override {
    return access_.Serve(*context, [&] {
      response->set_instance_id(access_.instance_id());
      response->set_engine_version(facts_.version);
      response->set_model(facts_.model);
      response->set_device(facts_.device);
      response->set_ranks(facts_.ranks);
      Fill(engine_, *response);
      if (facts_.add_status) facts_.add_status(*response);
      return OkStatus();
    });
  }

 private:
  StatusOr<int> AbortNamed(const v1::AbortRequest& request) {
    ASSIGN_OR_RETURN(const int requests, engine_.Abort({request.ids().begin(), request.ids().end()}));
    std::vector<SampleKey> keys;
    for (const v1::SampleKey& key : request.samples()) keys.emplace_back(key.abort_key(), key.index());
    ASSIGN_OR_RETURN(const int samples, engine_.AbortSamples(keys));
    return requests + samples;
  }

  Engine& engine_;
  const Access& access_;
  EngineFacts facts_;
  SinkWrapper wrap_;
  TaskThread writer_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeEngineService(Engine& engine, const Access& access, EngineFacts facts,
                                                 SinkWrapper wrap) {
  return std::make_unique<EngineService>(engine, access, std::move(facts), std::move(wrap));
}

}  // namespace moiety
