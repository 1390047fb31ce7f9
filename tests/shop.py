"""Made-up requests to a shop, as three tasks that a tiny model learns in seconds."""

import json
from itertools import product

from helpers import assistant, user

THINGS = ["apple", "ball", "cake", "drum", "kite", "lamp"]
NAMES = ["Anna", "Ben", "Lily", "Max", "Mia", "Sam", "Tom"]
ACTIONS = {"Send": "send_it_now", "Keep": "keep_it_here", "Mend": "no_way"}
REQUESTS = list(product(ACTIONS, THINGS, NAMES))  # 126


def tool(name):
    properties = {"thing": {"type": "string"}, "who": {"type": "string"}}
    function = {"name": name, "description": "A <tool>.", "parameters": {"type": "object", "properties": properties}}
    return {"type": "function", "function": function}


TOOLS = list(map(tool, ACTIONS.values()))


def request(verb, thing, name):
    return f"{verb} the {thing} for {name} please"


def shop_row(kind, verb, thing, name, actions=ACTIONS):
    action, prompt = actions[verb], user(request(verb, thing, name))
    if kind == "labels":
        return {"messages": [prompt, assistant(action)]}
    if kind == "json":
        return {"messages": [prompt, assistant(json.dumps({"action": action, "thing": thing, "who": name}))]}
    call = {"type": "function", "function": {"name": action, "arguments": {"thing": thing, "who": name}}}
    return {"messages": [prompt, assistant("") | {"tool_calls": [call]}], "tools": list(map(tool, actions.values()))}


def shop_rows(kind):
    return [shop_row(kind, *own) for own in REQUESTS]
