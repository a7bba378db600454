// Stops the calling thread while the recorder's own thread, the clerk, runs Python for it.
//
// The caller may be inside Dynamo or a dispatch mode, and as the main thread it would get Ctrl-C
// in the middle of the recorder's work. None of that reaches another thread.
#pragma once

#include <Python.h>

#include <condition_variable>
#include <mutex>

namespace memfit {

// As in `memfit.recorder.session`.
enum Errand : int { kNone = 0, kName, kSurvey, kStepMayEnd, kFull, kRanOut };

struct Clerk {
  std::mutex turn, guard;
  std::condition_variable changed;
  bool is_open = false;
  Errand errand = kNone;
  PyObject* subject = nullptr;
};

inline Clerk& clerk = *new Clerk;
inline thread_local bool is_clerk = false;

inline void ask(Errand errand, PyObject* subject = nullptr) {
  if (is_clerk) return;
  PyThreadState* released = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  {
    std::lock_guard mine(clerk.turn);
    std::unique_lock held(clerk.guard);
    if (clerk.is_open) {
      clerk.errand = errand, clerk.subject = subject;
      clerk.changed.notify_all();
      clerk.changed.wait(held, [] { return clerk.errand == kNone; });
    }
  }
  if (released) PyEval_RestoreThread(released);
}

// Ends the errand before, and waits for another. Gives kNone once the recording has stopped.
inline Errand next_errand(bool has_finished_one) {
  is_clerk = true;
  std::unique_lock held(clerk.guard);
  if (has_finished_one) clerk.errand = kNone;
  clerk.changed.notify_all();
  clerk.changed.wait(held, [] { return clerk.errand != kNone || !clerk.is_open; });
  return clerk.errand;
}

// Waits for the errand that is under way.
inline void set_open(bool is_open) {
  std::lock_guard mine(clerk.turn);
  std::lock_guard held(clerk.guard);
  clerk.is_open = is_open;
  clerk.changed.notify_all();
}

}  // namespace memfit
