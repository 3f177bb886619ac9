"""An environment that lets the model try again after a wrong answer."""

import re


class SecondChance:
    def reset(self, answer: str) -> None:
        self._answer = str(answer)
        self._tries = 0
        self._is_right = False

    def get_user_message(self, messages: list[dict]) -> str | None:
        """Called after each model turn that calls no tool. Returning None ends the rollout."""
        self._tries += 1
        self._is_right = self._answer in re.findall(r"\d+", messages[-1]["content"])
        return None if self._is_right or self._tries == 2 else "That is not right. What is the number?"

    def get_reward(self) -> float:
        return float(self._is_right and self._tries == 1)
