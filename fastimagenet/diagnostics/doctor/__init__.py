"""Why a run is slow, and how long it will take."""
