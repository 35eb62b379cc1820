# Copy this to .github/workflows/onnxdiff.yml, and set the two variables.
name: onnxdiff

on:
  pull_request:
  push:
    branches: [main]
  # A new release of a framework changes results with no commit.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

env:
  # What pip installs: the path of a clone or a wheel, or "onnxdiff[cpu] @ git+URL".
  ONNXDIFF: ".[cpu]"
  SUITES: examples/ci

jobs:
  onnxdiff:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install "$ONNXDIFF" pytest pytest-xdist
      # Its entries are keyed by library versions, so an old cache is never wrong.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/onnxdiff
          key: onnxdiff-${{ runner.os }}-${{ github.run_id }}
          restore-keys: onnxdiff-${{ runner.os }}-
      - run: python -m pytest "$SUITES" -n 2 --junitxml=reports/junit.xml
      - name: Add the summaries to the job's page
        if: ${{ !cancelled() }}
        run: find "$SUITES" -path '*/reports/*.md' -exec cat {} + >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ failure() }}
        with:
          name: onnxdiff-reports
          path: "**/reports/"
