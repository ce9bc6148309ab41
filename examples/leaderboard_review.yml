# A GitHub Actions workflow that reviews a board every hour and updates its page.
# Put it in .github/workflows/ of a PRIVATE repository: the cache holds scores of single queries
# against the sealed truth, and pull requests to a public repository can read its caches.
name: Review the leaderboard
on:
  schedule:
    - cron: "17 * * * *"
  workflow_dispatch:
concurrency: review
permissions:
  contents: read
jobs:
  review:
    runs-on: ubuntu-latest
    timeout-minutes: 55
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
      # One line of requirements.txt names the release or commit of tdahub that scores the board.
      # Review needs no GPU, and torch's default build brings gigabytes of CUDA libraries.
      - run: |
          pip install 'torch<3' --index-url https://download.pytorch.org/whl/cpu
          pip install -r requirements.txt
      # Without this cache, each run downloads and scores every entry again.
      - uses: actions/cache/restore@v6
        id: reviews
        with:
          path: ~/.cache/tdahub/reviews
          key: reviews-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: reviews-
      # The token must be able to write to the board and the Space, to close the board's pull
      # requests, and to read the sealed truth.
      - run: tdahub leaderboard review my-org/board --sealed my-org/sealed
        timeout-minutes: 40 # leaves time to save the scores so far
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/cache/save@v6
        if: ${{ always() && steps.reviews.outcome == 'success' }}
        with:
          path: ~/.cache/tdahub/reviews
          key: ${{ steps.reviews.outputs.cache-primary-key }}
      - run: tdahub leaderboard render my-org/board --space my-org/leaderboard
        if: ${{ !cancelled() }}
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
