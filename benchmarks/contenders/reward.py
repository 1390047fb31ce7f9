"""A reward that costs nothing, and under which groups seldom tie."""


def variety(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [len(set(ids)) / len(ids) for ids in completion_ids]
