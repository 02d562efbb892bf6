# Copy to .github/workflows/. The store lives on the branch gradmark-results, which this creates.
name: gradmark nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: The id of an alert to accept before the run
        required: false
      note:
        description: Why it is accepted
        required: false

permissions:
  contents: write

concurrency:
  group: gradmark-nightly

jobs:
  nightly:
    runs-on: ubuntu-latest
    env:
      STORE: ${{ github.workspace }}/../gradmark-results
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the baseline may be any earlier commit
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        # Your own requirements, which should name gradmark[notify] and pin torch.
        run: pip install -r requirements.txt
      - name: Fetch the store
        id: store
        run: |
          if git rev-parse --quiet --verify origin/gradmark-results; then
            git worktree add -B gradmark-results "$STORE" origin/gradmark-results
          else
            git worktree add --orphan -b gradmark-results "$STORE"
            printf '%s\n' report.html traces/ .nightly.lock > "$STORE/.gitignore"
          fi
      - name: Accept an alert
        if: inputs.accept != ''
        env:
          ALERT: ${{ inputs.accept }}
          NOTE: ${{ inputs.note }}
        run: gradmark alerts accept "$ALERT" --note "$NOTE" --results "$STORE"
      - name: Measure
        env:
          GRADMARK_NOTIFY: ${{ secrets.GRADMARK_NOTIFY }}
        run: gradmark nightly --results "$STORE" --report report.html --junit junit.xml
      - name: Keep the store
        if: ${{ !cancelled() && steps.store.outcome == 'success' }}
        run: |
          cd "$STORE"
          git add --all
          git -c user.name=gradmark -c user.email=gradmark@example.invalid \
            commit --allow-empty --message "Add the night of $(date -u +%F)"
          git push origin gradmark-results
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: gradmark-report
          path: |
            report.html
            junit.xml
