// Trees of small blocks behind one pointer. A registry may own them too, or instead of the caller.
#include <memory>
#include <vector>

namespace {

struct Leaf {
  std::vector<float> weights = std::vector<float>(1000);
};

struct Branch {
  std::unique_ptr<Branch> next;
  Leaf leaf;
};

struct Handle {
  std::shared_ptr<Branch> tree;
};

std::vector<std::shared_ptr<Branch>> registry;

void grow(Branch &branch) {
  auto added = std::make_unique<Branch>();
  added->next = std::move(branch.next);
  branch.next = std::move(added);
}

}  // namespace

extern "C" Handle *plant_tree(int is_registered) {
  auto *handle = new Handle{std::make_shared<Branch>()};
  for (int i = 0; i < 9; i++) grow(*handle->tree);
  if (is_registered) registry.push_back(handle->tree);
  return handle;
}

extern "C" void grow_tree(Handle *handle) { grow(*handle->tree); }
