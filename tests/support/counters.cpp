// Takes the place of CUDA's allocator in a build without one, as far as its counters go.
#include <c10/core/CachingDeviceAllocator.h>

namespace {

struct Counters : c10::DeviceAllocator {
  c10::CachingDeviceAllocator::DeviceStats stats;

  bool initialized() override { return true; }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    return stats;
  }
  c10::DataPtr allocate(size_t) override { TORCH_CHECK(false, "there is no CUDA device"); }
  void copy_data(void*, const void*, size_t) const override {}
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
};

auto* counters = new Counters;

}  // namespace

extern "C" void count(int allocated, int freed) {
  c10::SetAllocator(c10::kCUDA, counters);
  counters->stats.active[0].allocated += allocated;
  counters->stats.active[0].freed += freed;
}
