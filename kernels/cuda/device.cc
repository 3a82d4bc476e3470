// The CUDA Device. Weights and the KV cache come from an Arena each, so that they can sleep, and scratch buffers from
// cudaMalloc. Events and graphs wrap CUDA's own.
#include "kernels/cuda/device.h"

#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>

#include "core/host_memory.h"
#include "core/text.h"
#include "kernels/cuda/arena.h"
#include "kernels/cuda/transfer.h"
#include "kernels/cuda/twelve_bits/memory.h"
#include "kernels/cuda/virtual_memory.h"
#include "kernels/twelve_bits.h"

namespace moiety::cuda {
namespace {

constexpr int64_t kLargeHostBytes = 32 << 20;

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(Context& context) : context_(context) {
    context_.Bind();
    context_.Check(cudaEventCreate(&event_), "creating an event");
  }
  ~CudaEvent() override { cudaEventDestroy(event_); }

  void Record() override { context_.Check(cudaEventRecord(event_, context_.stream()), "recording an event"); }

  StatusOr<bool> Done() override {
    context_.Bind();  // Background commands ask from threads that have not chosen a GPU yet.
    const cudaError_t result = cudaEventQuery(event_);
    if (result != cudaErrorNotReady) context_.Check(result, "running queued work");
    RETURN_IF_ERROR(StatusOf(context_));
    return result == cudaSuccess;
  }

  double SecondsSince(const Event& earlier) const override {
    float milliseconds = 0;
    context_.Check(cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).event_, event_),
                   "timing events");
    return milliseconds * 1e-3;
  }

 private:
  Context& context_;
  cudaEvent_t event_ = nullptr;
};

class CudaGraph final : public Graph {
 public:
  CudaGraph(Context& context, cudaGraphExec_t graph) : context_(context), graph_(graph) {}
  ~CudaGraph() override { cudaGraphExecDestroy(graph_); }

  void Launch() override {
    context_.Bind();
    if (context_.ok()) context_.Check(cudaGraphLaunch(graph_, context_.stream()), "launching a graph");
  }

 private:
  Context& context_;
  cudaGraphExec_t graph_;
};

void CheckSameShape(const View& from, const View& to) {
  MOIETY_CHECK(from.dtype == to.dtype && from.rows == to.rows && from.cols == to.cols, "a copy's sides differ");
}

class CudaDevice final : public Gpu {
 public:
  CudaDevice(Context& context, const cudaDeviceProp& properties)
      : context_(context),
        name_(properties.name),
        id_(properties.uuid.bytes, sizeof(properties.uuid.bytes)),
        weights_(context.gpu(), transfers_),
        kv_cache_(context.gpu(), transfers_),
        twelve_bits_(context.gpu(), weights_, transfers_) {}

  bool is_gpu() const override { return true; }
  std::string name() const override { return name_; }
  std::string id() const override { return id_; }
  void* stream() const override { return context_.stream(); }
  bool runs_portable_kernels() const override { return context_.portable(); }

  MemoryInfo Memory() const override {
    context_.Bind();
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    context_.Check(cudaMemGetInfo(&free_bytes, &total_bytes), "asking for the free memory");
    const int64_t extension_bytes = twelve_bits_.extension_bytes();
    return {static_cast<int64_t>(free_bytes), static_cast<int64_t>(total_bytes),
            allocated_bytes_ + extension_bytes + context_.scratch_memory().mapped(), extension_bytes};
  }

  StatusOr<Buffer> Allocate(int64_t bytes, MemoryTag tag) override {
    if (bytes > Memory().total_bytes) {
      return absl::ResourceExhaustedError(absl::StrCat(BytesText(bytes), " is more than the GPU's whole memory"));
    }
    bytes = std::max<int64_t>(bytes, 1);
    if (tag != MemoryTag::kScratch) {
      ASSIGN_OR_RETURN(Buffer buffer, ArenaOf(tag).Allocate(bytes));
      return FreedAfterQueue(std::move(buffer), bytes);
    }
    void* data = nullptr;
    const std::string what = absl::StrCat("allocating ", BytesText(bytes), " on the GPU");
    RETURN_IF_ERROR(CudaStatus(cudaMalloc(&data, bytes), what.c_str()));
    Buffer buffer = FreedAfterQueue(Buffer(data, cudaFree), bytes);
    RETURN_IF_ERROR(transfers_.Zero(data, bytes));
    return buffer;
  }

  StatusOr<Buffer> AllocateTwelveBits(int64_t rows, int64_t cols) override {
    context_.Bind();
    ASSIGN_OR_RETURN(Buffer buffer, twelve_bits_.Allocate(rows, cols));
    return FreedAfterQueue(std::move(buffer), TwelveBitBytes(rows, cols));
  }

  StatusOr<int64_t> MakeRoom(std::span<const PlannedCopy> copies, int64_t promised) override {
    context_.Bind();
    return twelve_bits_.MakeRoom(copies, promised);
  }

  std::optional<TwelveBitValues> FindTwelveBits(const View& view) const override { return twelve_bits_.Find(view); }

  StatusOr<Buffer> AllocateHost(int64_t bytes) override {
    context_.Bind();
    const std::string what = absl::StrCat("pinning ", BytesText(bytes), " of host memory");
    // For a large buffer, cudaMallocHost would fault in small pages while it holds a driver lock that running steps
    // need. So the pages are allocated first, and only then registered.
    if (bytes >= kLargeHostBytes) {
      ASSIGN_OR_RETURN(const Buffer pages, AllocatePages(bytes));
      RETURN_IF_ERROR(CudaStatus(cudaHostRegister(pages.get(), bytes, cudaHostRegisterDefault), what.c_str()));
      return FreedAfterQueue(Buffer(pages.get(), [pages](void* start) { cudaHostUnregister(start); }));
    }
    void* data = nullptr;
    RETURN_IF_ERROR(CudaStatus(cudaMallocHost(&data, std::max<int64_t>(bytes, 1)), what.c_str()));
    std::fill_n(static_cast<char*>(data), bytes, 0);
    return FreedAfterQueue(Buffer(data, cudaFreeHost));
  }

  StatusOr<ForeignMemory> OpenForeign(const std::string& handle) override {
    cudaIpcMemHandle_t parsed = {};
    if (handle.size() != sizeof(parsed)) return Invalid("it has ", handle.size(), " bytes instead of ", sizeof(parsed));
    std::memcpy(&parsed, handle.data(), sizeof(parsed));
    context_.Bind();
    void* data = nullptr;
    const Status opened = CudaStatus(cudaIpcOpenMemHandle(&data, parsed, cudaIpcMemLazyEnablePeerAccess), "CUDA says");
    if (!opened.ok()) return absl::FailedPreconditionError(opened.message());
    Buffer mapping(data, [this](void* mapped) {
      context_.Bind();
      cudaIpcCloseMemHandle(mapped);
    });
    static const auto address_range = MOIETY_DRIVER_ENTRY(cuMemGetAddressRange);
    const auto start = reinterpret_cast<CUdeviceptr>(data);
    CUdeviceptr base = 0;
    size_t bytes = 0;
    if (address_range(&base, &bytes, start) != CUDA_SUCCESS) {
      return absl::FailedPreconditionError("CUDA does not know the size of its memory");
    }
    return ForeignMemory{std::move(mapping), static_cast<int64_t>(base + bytes - start)};
  }

  Status Sleep(MemoryTag tag, bool keep) override {
    RETURN_IF_ERROR(Synchronize());
    if (tag == MemoryTag::kKvCache) {
      scratch_bytes_ = std::max(scratch_bytes_, context_.scratch_memory().mapped());
      context_.scratch_memory().Unmap();
    }
    return ArenaOf(tag).Sleep(keep);
  }

  Status Wake(MemoryTag tag) override {
    RETURN_IF_ERROR(Synchronize());
    if (tag == MemoryTag::kKvCache) RETURN_IF_ERROR(context_.scratch_memory().Grow(scratch_bytes_));
    return ArenaOf(tag).Wake();
  }

  void Copy(View from, View to) override {
    CheckSameShape(from, to);
    if (from.elements() == 0 || !context_.ok()) return;
    context_.Bind();
    const bool packs = FindTwelveBits(from) || FindTwelveBits(to);
    context_.Check(packs ? twelve_bits_.QueueCopy(from, to, context_.stream()) : CopyAsync(from, to, context_.stream()),
                   "queueing a copy");
  }

  void Zero(View view) override {
    if (view.elements() == 0 || !context_.ok()) return;
    context_.Bind();
    const int64_t size = SizeOf(view.dtype);
    context_.Check(view.dense() ? cudaMemsetAsync(view.data, 0, view.bytes(), context_.stream())
                                : cudaMemset2DAsync(view.data, view.stride * size, 0, view.cols * size, view.rows,
                                                    context_.stream()),
                   "clearing GPU memory");
  }

  Status Transfer(View from, View to) override {
    CheckSameShape(from, to);
    context_.Bind();
    return FindTwelveBits(from) || FindTwelveBits(to) ? twelve_bits_.Transfer(from, to) : transfers_.Copy(from, to);
  }

  std::unique_ptr<Event> NewEvent() override { return std::make_unique<CudaEvent>(context_); }

  Status Synchronize() override {
    context_.Bind();
    context_.Check(cudaStreamSynchronize(context_.stream()), "running queued work");
    return StatusOf(context_);
  }

  StatusOr<std::unique_ptr<Graph>> Capture(const std::function<void()>& work) override {
    RETURN_IF_ERROR(StatusOf(context_));
    context_.Bind();
    constexpr const char* kWhat = "capturing a graph";
    const std::lock_guard lock(capture_mutex_);
    // Relaxed, so that neither other threads nor the libraries called by `work` are refused their CUDA calls.
    RETURN_IF_ERROR(CudaStatus(cudaStreamBeginCapture(context_.stream(), cudaStreamCaptureModeRelaxed), kWhat));
    work();
    cudaGraph_t recorded = nullptr;
    if (!context_.Check(cudaStreamEndCapture(context_.stream(), &recorded), kWhat)) return StatusOf(context_);
    const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(recorded, cudaGraphDestroy);
    RETURN_IF_ERROR(StatusOf(context_));
    cudaGraphExec_t executable = nullptr;
    RETURN_IF_ERROR(CudaStatus(cudaGraphInstantiate(&executable, recorded, 0), kWhat));
    std::unique_ptr<Graph> graph = std::make_unique<CudaGraph>(context_, executable);
    RETURN_IF_ERROR(CudaStatus(cudaGraphUpload(executable, context_.stream()), kWhat));
    return graph;
  }

 private:
  Arena& ArenaOf(MemoryTag tag) {
    MOIETY_CHECK(tag != MemoryTag::kScratch, "scratch memory does not sleep");
    return tag == MemoryTag::kWeights ? weights_ : kv_cache_;
  }

  // Wraps `buffer` so that freeing it first waits for the queue, whose work may still use it. Until then
  // `device_bytes` count as allocated.
  Buffer FreedAfterQueue(Buffer buffer, int64_t device_bytes = 0) {
    allocated_bytes_ += device_bytes;
    void* data = buffer.get();
    return {data, [this, device_bytes, buffer = std::move(buffer)](void* /*data*/) mutable {
              context_.Bind();
              const std::lock_guard lock(capture_mutex_);
              cudaStreamSynchronize(context_.stream());
              buffer.reset();
              allocated_bytes_ -= device_bytes;
            }};
  }

  Context& context_;
  std::string name_;
  std::string id_;
  Transfers transfers_;
  Arena weights_;
  Arena kv_cache_;
  TwelveBitMemory twelve_bits_;
  std::atomic<int64_t> allocated_bytes_ = 0;
  int64_t scratch_bytes_ = 0;           // What the kernels' scratch memory had when it went to sleep with the KV cache.
  std::recursive_mutex capture_mutex_;  // Synchronising with a stream during a graph capture would abort the capture.
};

}  // namespace

std::unique_ptr<Gpu> MakeDevice(Context& context, const cudaDeviceProp& properties) {
  return std::make_unique<CudaDevice>(context, properties);
}

Status StatusOf(const Context& context) {
  return context.ok() ? OkStatus() : absl::InternalError(absl::StrCat("GPU ", context.gpu(), ": ", context.error()));
}

}  // namespace moiety::cuda
