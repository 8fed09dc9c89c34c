// XLA uses its own all-reduce kernels only on a card that reports active NVLinks.
enum { kLinkCount = 91, kUnsigned = 1, kNotSupported = 3 };
typedef struct {
  unsigned id, scope;
  long long time, latency;
  int type, result;
  unsigned long long value;
} Field;

int nvmlDeviceGetFieldValues(void* device, int count, Field* fields) {
  for (Field* field = fields; field < fields + count; field++) {
    field->result = field->id == kLinkCount ? 0 : kNotSupported;
    field->type = kUnsigned;
    field->value = 18;
  }
  return 0;
}
int nvmlDeviceGetNvLinkState(void* device, unsigned link, int* active) { return *active = 1, 0; }
int nvmlDeviceGetNvLinkCapability(void* device, unsigned link, int which, unsigned* has) {
  return *has = 1, 0;
}
