from trimtab.core.events import Result as Result
