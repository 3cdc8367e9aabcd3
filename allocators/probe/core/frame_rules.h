// How to get from one frame to its caller, as read from the module's .eh_frame.
// "bp" is the frame pointer: rbp on x86-64, and x29 on aarch64.
#pragma once

#include <stdint.h>

enum frame_base {
  BASE_UNKNOWN,  // the walk ends here
  BASE_SP,
  BASE_BP,
  BASE_SAVED_AT_BP,  // a function that realigns its stack keeps the frame's top in a slot
};

// The frame's top is `top_offset` from the base.
struct frame_rule {
  enum frame_base base;
  int64_t top_offset;
  int64_t return_offset;  // where the return address is saved, from the top
  int64_t bp_offset;      // where the caller's bp is saved, from the top; 0 if bp is untouched
};

__attribute__((visibility("hidden"))) struct frame_rule read_frame_rule(const uint8_t *eh_frame_hdr,
                                                                        uintptr_t address);
