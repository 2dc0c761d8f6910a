apiVersion: v2
name: baton
description: An inference server for models that answer in stages
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
