"""A customer orders goods. The model looks up the stock, packs the parcel, and hears if it is wrong."""

from collections import Counter


class Stockroom:
    """Each rollout has its own instance. `stock` and `pack` are its tools."""

    def reset(self, shelves: dict[str, dict[str, int]], order: dict[str, int]) -> str:
        self._shelves = {name: Counter(goods) for name, goods in shelves.items()}
        self._order, self._parcel = Counter(order), Counter()
        self._complaints = 0
        return f" The shelves are {', '.join(shelves)}."

    def stock(self, shelf: str) -> str:
        """List what is on a shelf.

        Args:
            shelf: The shelf's name.
        """
        return _listed(self._shelf(shelf)) or "nothing"

    def pack(self, shelf: str, item: str, count: int) -> str:
        """Move goods from a shelf into the parcel. They cannot be put back.

        Args:
            shelf: The shelf's name.
            item: The item, as `stock` names it.
            count: How many.
        """
        goods = self._shelf(shelf)
        # What a tool raises goes to the model as the result, and the rollout goes on.
        if not isinstance(count, int) or count < 1:
            raise ValueError("count must be a whole number above 0")
        if count > goods[item]:
            raise ValueError(f"shelf {shelf} has {goods[item]} of {item}")
        goods[item] -= count
        self._parcel[item] += count
        return f"The parcel holds {_listed(self._parcel)}."

    def get_user_message(self, messages: list[dict]) -> str | None:
        """Called when the model speaks and calls no tool. The customer complains once."""
        missing = self._order - self._parcel
        if not missing or self._complaints:
            return None
        self._complaints += 1
        return f"The parcel still lacks {_listed(missing)}."

    def get_reward(self) -> float:
        """It judges the parcel, not the words. Missing and surplus goods cost; a complaint halves it."""
        overlap = (self._order & self._parcel).total() / (self._order | self._parcel).total()
        return overlap / (1 + self._complaints)

    def get_metrics(self) -> dict[str, float]:
        return {"complaints": self._complaints}

    def _shelf(self, name: str) -> Counter[str]:
        if name not in self._shelves:
            raise ValueError(f"the shelves are {', '.join(self._shelves)}")
        return self._shelves[name]


def _listed(goods: Counter[str]) -> str:
    return ", ".join(f"{count} {item}" for item, count in goods.items() if count)
