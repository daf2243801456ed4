apiVersion: v2
name: agent
version: 1.0.0
description: Uses its values in each way that a setting supports, and in several that it must reject.
