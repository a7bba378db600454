// The tests' own meter: sits in front of the CPU allocator, and can refuse like a small device.
#include <c10/core/CPUAllocator.h>

#include <map>
#include <mutex>

struct Counters {
  int64_t live, peak, limit;
};

namespace {

Counters counters{0, 0, INT64_MAX};
c10::Allocator* inner = nullptr;
auto* guard = new std::mutex;
auto* outstanding = new std::map<void*, int64_t>;

void give_back(void* data) {
  {
    std::scoped_lock lock(*guard);
    if (auto entry = outstanding->extract(data)) counters.live -= entry.mapped();
  }
  inner->raw_deallocate(data);
}

class Metered : public c10::Allocator {
  c10::DataPtr allocate(size_t request) override {
    std::scoped_lock lock(*guard);
    const int64_t after = counters.live + static_cast<int64_t>(request);
    TORCH_CHECK_WITH(OutOfMemoryError, request == 0 || after <= counters.limit,
                     "Tried to allocate ", request, " bytes above the limit of ", counters.limit);
    void* data = inner->raw_allocate(request);
    if (data) outstanding->emplace(data, request);
    counters.live = after;
    if (after > counters.peak) counters.peak = after;
    return c10::DataPtr(data, data, give_back, c10::DeviceType::CPU);
  }
  c10::DeleterFnPtr raw_deleter() const override { return give_back; }
  void copy_data(void* target, const void* source, size_t count) const override {
    inner->copy_data(target, source, count);
  }
};

}  // namespace

extern "C" Counters* start_metering() {
  inner = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new Metered, 1);
  return &counters;
}
