"""Calls the API server through the official client, with plain JSON in place of its slowly imported models."""

import importlib.util
import json
import os
import time
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

from keepstep.errors import UserError
from keepstep.run.files import JsonDict

_SECONDS = 10
_PAUSES = (1, 2, 4)  # seconds before each retry of a request that got HTTP 429 (Too Many Requests)
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PREFIXES = {"jobs": "/apis/batch/v1", "pods": "/api/v1", "serviceaccounts": "/api/v1", "events": "/api/v1"}
_MISSING = "launcher=kubernetes needs its client: pip install 'keepstep[kubernetes]'"


class ApiError(Exception):
    def __init__(self, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.status = status  # the HTTP status, or 0 if there was no answer


def require() -> None:
    if not importlib.util.find_spec("kubernetes"):
        raise UserError(_MISSING)


class Client:
    """An API client for one namespace. It uses the user's kubeconfig or, in a pod without one, the service account."""

    def __init__(self, namespace: str | None, context: str | None = None) -> None:
        """Raises ApiError, as all methods do."""
        try:
            from kubernetes import client, config
        except ImportError:
            raise ApiError(_MISSING) from None
        settings, kubeconfig = client.Configuration(), os.environ.get("KUBECONFIG") or "~/.kube/config"
        settings.retries = 0
        try:
            if any(Path(path).expanduser().exists() for path in kubeconfig.split(os.pathsep) if path):
                config.load_kube_config(kubeconfig, context, settings, persist_config=False)
                contexts, current = config.list_kube_config_contexts(kubeconfig)
                chosen = next((each for each in contexts if each["name"] == context), current)
                self.context: str | None = chosen["name"]
                self.namespace: str = namespace or chosen["context"].get("namespace", "default")
            elif "KUBERNETES_SERVICE_HOST" in os.environ and not context:
                config.load_incluster_config(settings)
                self.context, self.namespace = None, namespace or _OWN_NAMESPACE.read_text()
            else:
                raise FileNotFoundError(f"{kubeconfig} does not exist")
        except Exception as error:  # YAML, the credential plugins and the client each raise their own types
            raise ApiError(f"There is no usable kubeconfig: {error}") from None
        self._api = client.ApiClient(settings)

    def get(self, resource: str, name: str) -> JsonDict | None:
        """Fetches an object. Returns None if it does not exist."""
        try:
            return self._call("GET", resource, name)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def find(self, resource: str, **selectors: str) -> list[JsonDict]:
        return list(self._call("GET", resource, query=selectors)["items"])

    def create(self, resource: str, body: JsonDict) -> JsonDict:
        """Creates an object. A field that the server does not know is an error."""
        return self._call("POST", resource, body=body, query={"fieldValidation": "Strict"})

    def patch(self, resource: str, name: str, body: JsonDict) -> None:
        self._call("PATCH", resource, name, body)

    def delete(self, resource: str, name: str) -> None:
        self._call("DELETE", resource, name, query={"propagationPolicy": "Background"})  # also deletes a Job's pods

    def _call(
        self, method: str, resource: str, name: str = "", body: Any = None, query: Mapping[str, str] = {}
    ) -> JsonDict:
        path = f"{_PREFIXES[resource]}/namespaces/{self.namespace}/{resource}/{name}".rstrip("/")
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json", "Content-Type": content_type}
        for pause in (*_PAUSES, None):
            status, text = self._request(method, path, headers, body, query)
            if status != HTTPStatus.TOO_MANY_REQUESTS or pause is None:
                break
            time.sleep(pause)
        try:
            answer = dict(json.loads(text))
        except ValueError:  # a proxy's page, or the server's refusal of too many requests
            raise ApiError(f"The API server answers {status}: {text.strip()[:200]}", status) from None
        if status >= 300:
            raise ApiError(str(answer.get("message", status)), status)
        return answer

    def _request(
        self, method: str, path: str, headers: dict[str, str], body: Any, query: Mapping[str, str]
    ) -> tuple[int, str]:
        try:
            request = self._api.param_serialize(
                method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
            )
            response = self._api.call_api(*request, _request_timeout=_SECONDS)
            return response.status, response.read().decode(errors="replace")
        except Exception as error:  # urllib3, TLS and the credential plugins each raise their own types
            cause = getattr(error, "reason", error)
            raise ApiError(f"The API server at {self._api.configuration.host} does not answer: {cause}") from None
