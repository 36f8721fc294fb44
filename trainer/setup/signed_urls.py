"""Takes the credentials out of the data's URLs, so that only the download sees them."""

from dataclasses import replace

from keepstep.errors import UserError
from keepstep.launch.config import urls
from keepstep.trainer.config import Config


def moved_aside(config: Config) -> Config:
    """Replaces each URL that has credentials with its `urls.label`. `resolved.signed_urls` keeps the full URL."""
    resolved = config.resolved
    full_urls: dict[str, str] = {}  # each URL with its credentials, by its label
    given: dict[str, str] = {}  # the entries of `full_urls` that come from this command

    def label(path: str) -> str:
        name = urls.label(path)
        if name != path:
            if given.setdefault(name, path) != path:
                raise UserError(f"Two of the data's URLs name {name}, and differ only in their credentials. Give one.")
            full_urls[name] = path
        elif name in resolved.signed_urls:
            full_urls.setdefault(name, resolved.signed_urls[name])
        return name

    config = config.with_data_paths(label)
    other_data = {urls.label(path): name for path, name in resolved.other_data.items()}
    return replace(config, resolved=replace(resolved, signed_urls=full_urls, other_data=other_data))
