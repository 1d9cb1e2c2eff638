"""A scripted model behind the four APIs that agents speak. Whatever it is asked, it runs `command` once, and then ends.

It also plays the OAuth servers of subscription logins, whose refresh tokens work only once.
"""

import base64
import http.server
import itertools
import json
import re
import subprocess
import time
from urllib.parse import parse_qsl

DONE = "The-script-has-ended"
_SHELL_TOOLS = ("Bash", "bash", "exec_command", "run_shell_command")
_numbers = itertools.count(1)


def jwt(claims):
    parts = [json.dumps({"alg": "RS256"}).encode(), json.dumps(claims).encode(), b"made-up-signature-of-hunter2"]
    return ".".join(base64.urlsafe_b64encode(part).rstrip(b"=").decode() for part in parts)


ACCOUNT = {"chatgpt_account_id": "account-1", "chatgpt_plan_type": "plus", "chatgpt_user_id": "user-1"}
ID_TOKEN = jwt({"email": "me@example.com", "https://api.openai.com/auth": ACCOUNT})


class Script:
    def __init__(self):
        self.reset()

    def reset(self):
        self.command = None  # for the agent's shell tool
        self.tool = None  # a pattern for the name of another tool to give it to
        self.text = DONE
        self.accepted = set()  # keys and access tokens
        self.refresh_token = None
        self.refreshes = []
        self.requests = []  # (host and path, credential, body)
        self.results = []  # what tools have returned

    @property
    def prompts(self):
        return "\n".join(body for _, credential, body in self.requests if credential in self.accepted)

    def call(self, names, result):
        """Return the name of the tool to call now, if any."""
        if result is not None:
            self.results.append(result if isinstance(result, str) else json.dumps(result))
        elif self.command:
            return next(
                (one for one in names if (re.search(self.tool, one) if self.tool else one in _SHELL_TOOLS)), None
            )
        return None


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def send(self, content, status=200, kind="application/json"):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def events(self, events, end=""):
        lines = [f"event: {one.get('type')}\n" * ("type" in one) + f"data: {json.dumps(one)}\n\n" for one in events]
        self.send("".join(lines) + end, kind="text/event-stream")

    def read_body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:-2]
            if not size:
                break
        if (encoding := self.headers.get("Content-Encoding")) in ("gzip", "zstd"):
            body = subprocess.run([encoding, "-dc"], input=body, capture_output=True, check=True).stdout
        return body.decode(errors="replace")

    def answer(self):
        script, body, path = self.server.world.models, self.read_body(), self.path.partition("?")[0]
        given = [
            self.headers.get(name, "").removeprefix("Bearer ")
            for name in ("Authorization", "X-Api-Key", "X-Goog-Api-Key")
        ]
        credential = next(filter(None, given), None)
        script.requests.append((self.headers["Host"] + path, credential, body))
        if path.endswith("/token"):
            return self.refresh(script, json.loads(body) if body.startswith("{") else dict(parse_qsl(body)))
        if credential not in script.accepted and self.command != "HEAD":
            return self.send({"type": "error", "error": {"type": "authentication_error", "message": "bad key"}}, 401)
        if "Upgrade" in self.headers:
            return self.send({}, 426)
        for ending, speak in (
            ("/messages", self.anthropic),
            ("/responses", self.openai_responses),
            ("/chat/completions", self.chat),
            ("enerateContent", self.gemini),
        ):
            if path.endswith(ending):
                return speak(script, json.loads(body))
        if path.endswith(":loadCodeAssist"):
            return self.send({"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "made-up"})
        if path.endswith("/accounts/check"):
            routing = {"workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}
            return self.send({"accounts": [{"id": "account-1", **routing}]})
        if path.endswith("/tokeninfo"):
            return self.send({"expires_in": 3600, "scope": "openid"})
        return self.send({"error": "there is no such thing here"}, 404)

    do_GET = do_POST = do_HEAD = answer

    def refresh(self, script, asked):
        script.refreshes.append(asked)
        if asked.get("refresh_token") != script.refresh_token:
            return self.send({"error": "invalid_grant", "error_description": f"{asked['refresh_token']} is spent"}, 400)
        access, script.refresh_token = (f"{kind}-hunter2-number-{next(_numbers)}" for kind in ("access", "refresh"))
        script.accepted = {access}
        tokens = {"access_token": access, "refresh_token": script.refresh_token, "id_token": ID_TOKEN}
        return self.send(tokens | {"token_type": "Bearer", "expires_in": 3600, "scope": "user:inference user:profile"})

    def anthropic(self, script, asked):
        turns = itertools.takewhile(lambda turn: turn["role"] != "assistant", reversed(asked["messages"]))
        blocks = [block for turn in turns if isinstance(turn["content"], list) for block in turn["content"]]
        result = next((block.get("content", "") for block in blocks if block["type"] == "tool_result"), None)
        if tool := script.call([one.get("name", "") for one in asked.get("tools", ())], result):
            block = {"type": "tool_use", "id": f"toolu_{next(_numbers)}", "name": tool, "input": {}}
            arguments = {"command": script.command} | ({} if script.tool else {"description": "Work"})
            delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": script.text}
        usage, reason = {"input_tokens": 1, "output_tokens": 1}, "tool_use" if tool else "end_turn"
        message = {"id": f"msg_{next(_numbers)}", "type": "message", "role": "assistant", "model": asked["model"]}
        if not asked.get("stream"):
            content = [{"type": "text", "text": script.text}]
            return self.send(message | {"content": content, "stop_reason": "end_turn", "usage": usage})
        return self.events([
            {"type": "message_start", "message": message | {"content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
            {"type": "message_stop"},
        ])  # fmt: skip

    def openai_responses(self, script, asked):
        last = next(one for one in reversed(asked["input"]) if one.get("role") in (None, "user") and "tools" not in one)
        offered = [*asked.get("tools", ()), *(tool for one in asked["input"] for tool in one.get("tools", ()))]
        spaces = {inner["name"]: one["name"] for one in offered for inner in one.get("tools", ())}
        names = [*(one.get("name", "") for one in offered), *spaces]
        ident = f"item_{next(_numbers)}"
        if tool := script.call(names, last.get("output")):
            arguments = {"cmd" if tool == "exec_command" else "command": script.command}
            arguments |= {"yield_time_ms": 30000} if tool == "exec_command" else {}
            item = {"type": "function_call", "id": ident, "call_id": ident, "name": tool, "status": "completed"}
            item |= {"arguments": json.dumps(arguments)} | ({"namespace": spaces[tool]} if tool in spaces else {})
            deltas = []
        else:
            content = [{"type": "output_text", "text": script.text, "annotations": []}]
            item = {"type": "message", "id": ident, "role": "assistant", "content": content}
            deltas = [{"type": "response.output_text.delta", "item_id": ident, "delta": script.text}]
        usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        response = {"id": f"resp_{ident}", "created_at": int(time.time()), "model": asked["model"]}
        return self.events([
            {"type": "response.created", "response": response},
            {"type": "response.output_item.added", "output_index": 0, "item": item},
            *deltas,
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": response | {"usage": usage}},
        ])  # fmt: skip

    def chat(self, script, asked):
        last = asked["messages"][-1]
        names = [one["function"]["name"] for one in asked.get("tools", ())]
        message = {"role": "assistant", "content": script.text}
        if tool := script.call(names, last["content"] if last["role"] == "tool" else None):
            function = {"name": tool, "arguments": json.dumps({"command": script.command, "description": "Work"})}
            call = {"index": 0, "id": f"call_{next(_numbers)}", "type": "function", "function": function}
            message = {"role": "assistant", "tool_calls": [call]}
        choice = {"index": 0, "finish_reason": "tool_calls" if tool else "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        reply = {"id": "chat", "created": 1, "model": asked["model"], "usage": usage}
        if asked.get("stream"):
            return self.events([reply | {"choices": [choice | {"delta": message}]}], "data: [DONE]\n\n")
        return self.send(reply | {"choices": [choice | {"message": message}]})

    def gemini(self, script, outer):
        asked = outer.get("request", outer)  # Code Assist wraps both the request and the response.
        result = next(
            (one["functionResponse"] for one in asked["contents"][-1]["parts"] if "functionResponse" in one), None
        )
        names = [one["name"] for tools in asked.get("tools", ()) for one in tools.get("functionDeclarations", ())]
        tool = script.call(names, result)
        part = {"functionCall": {"name": tool, "args": {"command": script.command}}} if tool else {"text": script.text}
        reply = {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
        reply = {"response": reply} if "request" in outer else reply
        return self.events([reply]) if "stream" in self.path else self.send(reply)
