"""Base classes for objects that close themselves at the end of a ``with`` block."""

from abc import abstractmethod
from typing import Self


class Closing:
    """Calls ``close`` at the end of a ``with`` block."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClosing:
    """Awaits ``close`` at the end of an ``async with`` block."""

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
