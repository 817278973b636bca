apiVersion: v2
name: node-watcher
description: Holds each node's shutdown until its pods are drained and its volumes are proven free
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
