// The values of the residency table, as in strata/tiers/residency.py.
#pragma once

enum { VRAM, RAM, ON_FILE, MOVING };
