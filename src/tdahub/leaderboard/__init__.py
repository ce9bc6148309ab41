"""Leaderboards whose scores are recomputed from the submitted attributions."""

from tdahub.leaderboard.board import Leaderboard
from tdahub.leaderboard.sealed import push_sealed

__all__ = ["Leaderboard", "push_sealed"]
