# Save as .github/workflows/leaks.yml.
name: Leaks
on: pull_request

permissions:
  contents: read

jobs:
  leaks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - uses: OWNER/leakhunt@main # where you get leakhunt; better, pin a commit
        with:
          target: scenario.py
          arguments: --max-peak 2GiB --allocator system --allocator jemalloc
          install-allocators: jemalloc
