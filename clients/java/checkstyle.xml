<?xml version="1.0"?>
<!DOCTYPE module PUBLIC "-//Checkstyle//DTD Checkstyle Configuration 1.3//EN"
    "https://checkstyle.org/dtds/configuration_1_3.dtd">
<module name="Checker">
  <module name="FileTabCharacter"/>
  <module name="NewlineAtEndOfFile"/>
  <module name="LineLength">
    <property name="max" value="110"/>
  </module>
  <module name="TreeWalker">
    <module name="AvoidStarImport"/>
    <module name="UnusedImports"/>
    <module name="ConstantName"/>
    <module name="MemberName"/>
    <module name="MethodName"/>
    <module name="NeedBraces"/>
    <module name="EmptyCatchBlock"/>
    <module name="StringLiteralEquality"/>
    <module name="MissingJavadocMethod">
      <property name="allowedAnnotations" value="After, Override, Test"/>
    </module>
    <module name="MissingJavadocType"/>
  </module>
</module>
