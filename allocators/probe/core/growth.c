// Decides when a monitored process has grown enough to be worth tracing.
//
// While it is level, sampling is at its thinnest and pymalloc has no hooks. The exact totals are
// still read, and a rise in them turns tracing on until they have stopped setting new highs.
#include "probe.h"

#define SETTLING_NS (15000 * MS)
#define PERIOD_NS (60000 * MS)
// A leak of 0.25 MiB an hour rises again within this time, and so stays traced.
#define TRACING_AFTER_RISE_NS (1800000 * MS)

enum { RISE_BYTES = 128 << 10, FLOOR_CHECKPOINTS = 4 };
// A leak of small objects would be lost in the swings of the total.
enum gauge { ALL_BYTES, SMALL_OBJECTS, GAUGES };

PER_RECORDING static struct {
  struct {
    int64_t levels[FLOOR_CHECKPOINTS];
    int64_t mark;         // a floor that is well above this is a rise
    int64_t period_high;  // the highest floor of the present period
  } gauges[GAUGES];
  int64_t began_ns, period_began_ns, rose_ns;
  bool is_tracing;
  unsigned checkpoints;
} growth;

bool is_tracing_forced;

bool is_tracing(void) {
  return !policy.is_monitored || is_tracing_forced || LOAD(growth.is_tracing);
}

// Floors are compared, since a level includes whatever the requests in flight have borrowed.
static bool has_risen(enum gauge which, int64_t level, bool is_settling, bool ends_period) {
  __typeof__(growth.gauges[0]) *gauge = &growth.gauges[which];
  gauge->levels[growth.checkpoints % FLOOR_CHECKPOINTS] = level;
  for (unsigned at = 0; at < FLOOR_CHECKPOINTS && at < growth.checkpoints; at++)
    if (gauge->levels[at] < level) level = gauge->levels[at];
  bool is_rise = level > gauge->mark + RISE_BYTES;
  if (is_rise || is_settling) gauge->mark = level;
  if (level > gauge->period_high || is_settling) gauge->period_high = level;
  if (ends_period) {
    // After memory has been given back, a leak must not have to fill that room first.
    if (gauge->period_high + RISE_BYTES < gauge->mark) gauge->mark = gauge->period_high;
    gauge->period_high = level;
  }
  return is_rise && !is_settling;
}

void note_growth(const struct checkpoint *checkpoint) {
  int64_t now_ns = checkpoint->time_ns, levels[GAUGES] = {0};
  for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++)
    levels[ALL_BYTES] += checkpoint->totals[size_class].bytes;
  for (unsigned index = 0; index < PYMALLOC_CLASSES; index++)
    levels[SMALL_OBJECTS] += checkpoint->totals[CLASS_PYTHON_SMALL + index].bytes;
  if (!growth.checkpoints) growth.began_ns = growth.period_began_ns = now_ns;
  bool is_settling = now_ns - growth.began_ns < SETTLING_NS;
  bool ends_period = now_ns - growth.period_began_ns > PERIOD_NS;
  if (ends_period) growth.period_began_ns = now_ns;
  for (enum gauge which = 0; which < GAUGES; which++)
    if (has_risen(which, levels[which], is_settling, ends_period)) growth.rose_ns = now_ns;
  growth.checkpoints++;
  STORE(growth.is_tracing, growth.rose_ns && now_ns - growth.rose_ns < TRACING_AFTER_RISE_NS);
}
