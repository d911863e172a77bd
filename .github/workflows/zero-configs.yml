# Smoke-test ZeRO configs with no GPU. To use it in another repository, point pip at a checkout or git URL
# of minimind-ds in place of ".", and name your own files.
name: ZeRO configs
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      # The runner has no GPU, and torch's default build brings several GB of CUDA libraries.
      - run: pip install -c constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -c constraints.txt .
      - run: minimind-ds check --strict ds_configs/*.json
