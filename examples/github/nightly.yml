# Copy to .github/workflows/. The store lives on the branch gradmark-results, which this creates.
name: gradmark nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: The ids of alerts to accept, in place of measuring
        required: false
      note:
        description: Why they are accepted
        required: false

permissions:
  contents: write

jobs:
  nightly:
    # Only the default branch may move a baseline. Pull requests have pull-request.yml.
    if: github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch
    runs-on: ubuntu-latest
    # GitHub cancels a waiting job when another joins its group, so each accept has its own.
    concurrency: gradmark-${{ inputs.accept && github.run_id || 'nightly' }}
    env:
      STORE: ${{ github.workspace }}/../gradmark-results
      GRADMARK_MACHINE: github # hosted runners differ from job to job, and are one machine here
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
            git worktree add --detach --no-checkout "$STORE"
            git -C "$STORE" symbolic-ref HEAD refs/heads/gradmark-results
            printf '%s\n' report.html traces/ .nightly.lock > "$STORE/.gitignore"
          fi
      - name: Accept alerts
        if: inputs.accept != ''
        env:
          ALERTS: ${{ inputs.accept }}
          NOTE: ${{ inputs.note }}
        run: |
          read -r -a ids <<< "${ALERTS//,/ }"
          gradmark alerts accept --note "$NOTE" --results "$STORE" -- "${ids[@]}"
      - name: Measure
        if: inputs.accept == ''
        env:
          GRADMARK_NOTIFY: ${{ secrets.GRADMARK_NOTIFY }}
        run: gradmark nightly --results "$STORE" --report report.html --junit junit.xml
      - name: Keep the store
        if: ${{ !cancelled() && steps.store.outcome == 'success' }}
        env:
          GIT_AUTHOR_NAME: gradmark
          GIT_AUTHOR_EMAIL: gradmark@example.invalid
          GIT_COMMITTER_NAME: gradmark
          GIT_COMMITTER_EMAIL: gradmark@example.invalid
        # An accept may land while a night runs. The store's .gitattributes joins their lines.
        run: |
          cd "$STORE"
          git add --all
          git commit --allow-empty --message "Update the store on $(date -u +%F)"
          for _ in 1 2 3; do
            git push origin gradmark-results && exit 0
            git pull --rebase origin gradmark-results
          done
          exit 1
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() && inputs.accept == '' }}
        with:
          name: gradmark-report
          path: |
            report.html
            junit.xml
