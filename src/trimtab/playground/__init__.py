"""The playground: its files, and the routes that only it needs."""

from trimtab.dialects.route import Route

ROUTES: tuple[Route, ...] = ()
